"""The tests by which jobs recognise torch's errors: a class, and perhaps words of the text."""

import torch.distributed as dist

HANDLERS = {
    "RuntimeError": (RuntimeError, ""),
    "DistError": (dist.DistError, ""),
    "DistBackendError": (dist.DistBackendError, ""),
    "DistNetworkError": (dist.DistNetworkError, ""),
    "DistStoreError": (dist.DistStoreError, ""),
    "timed out": (RuntimeError, "timed out"),
    "wait timeout": (RuntimeError, "wait timeout"),
    "by peer": (RuntimeError, "by peer"),
    "monitoredBarrier": (RuntimeError, "monitoredbarrier"),
}


def describe(error):
    """The start of the error, and the names of the handlers that would take it."""
    text = str(error).lower()
    return {
        "error": f"{type(error).__name__}: {error}"[:300],
        "handlers": [
            name
            for name, (kind, words) in HANDLERS.items()
            if isinstance(error, kind) and words in text
        ],
    }


def missed_handlers(stock, watched):
    """The handlers that take torch's error and not ours. Each outcome may hold no error."""
    missed = set(stock.get("handlers", ())) - set(watched.get("handlers", ()))
    # Torch names its barrier only if the peer goes after that has begun. Where the error is torch's
    # own on both sides, that race is all that differs.
    is_torchs_own = watched.get("error", "").startswith("RuntimeError:")
    if is_torchs_own and "by peer" in watched["handlers"]:
        missed.discard("monitoredBarrier")
    return missed
