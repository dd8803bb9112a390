"""Defines the public functions. Torch is imported only when one of them needs it."""

import dataclasses
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal

from .._discovery import job
from .._outputs import metrics
from .._report import Report
from .._session import logger, session, warn_once
from .._session.settings import Duration, is_switched_off, read_settings, unknown_variables

_switching = threading.RLock()


def _replace_lock() -> None:
    global _switching
    _switching = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)


def enable(
    *,
    timeout: Duration | None = None,
    timeout_scope: Literal["default", "all"] | None = None,
    warn_after: Duration | None = None,
    action: Literal["raise", "exit", "warn"] | None = None,
    report_dir: str | os.PathLike[str] | None = None,
    on_hang: Callable[[Report], object] | Callable[[], object] | None = None,
    on_hang_timeout: Duration | None = None,
    prometheus: bool | None = None,
    adapter: Literal["auto", "native", "basic"] | None = None,
    nccl_profiler: bool | None = None,
    cuda_graphs: bool | None = None,
    webhook: str | None = None,
    webhook_redact: bool | None = None,
) -> None:
    """Watches this process's collectives. Call it on every rank, before or after its group is made.

    Durations are seconds, timedeltas or texts such as "10m". An argument that is left out comes
    from the variable COLLECTIVE_WATCHDOG_<NAME>, or else from its default; each call starts afresh
    from those. With COLLECTIVE_WATCHDOG=0 this does nothing.

    Args:
        timeout: How long a wait may last when no fault can be proved. By default, exactly as long
            as torch would let it.
        timeout_scope: With "all", `timeout` also applies to waits in the store, where jobs may
            idle on purpose.
        warn_after: When a wait is first logged, with its diagnosis. The default is 30 seconds.
        action: "raise", the default; "exit" to print the error and end the process without
            unwinding; or "warn" to only ever report.
        report_dir: The folder for each incident's JSON file. The default is a temporary one.
        on_hang: Runs on every live rank, on a thread of its own, before anything is aborted. It
            gets the Report if it takes an argument, and may not make collectives.
        on_hang_timeout: How long `on_hang` may take. The default is 60 seconds.
        prometheus: Whether to export metrics through prometheus_client.
        adapter: "native" sees every call, and is compiled for this torch. "basic" reads Flight
            Recorder, and promises less. "auto", the default, is "basic" where "native" fails.
            If that fails too, "auto" logs an error and leaves the watchdog off; the others raise.
        nccl_profiler: Whether to warn of hangs in NCCL calls that bypass torch, through a plugin
            for NCCL's profiler. It must be on before the process makes its first communicator.
        cuda_graphs: Whether to follow the collectives in CUDA graphs, which adds nodes to them.
            With False, a group's calls are no longer compared once one of them has been captured.
        webhook: A URL to which each warning, verdict and end of a wait is posted once, as JSON.
        webhook_redact: Whether those posts leave out source lines and the text of exceptions.
    """
    arguments = dict(locals())
    if is_switched_off():
        return
    settings = read_settings(**arguments)
    for line in unknown_variables() if job.speaks_for_job() else ():
        warn_once("watchdog: %s", line)
    if settings.prometheus:
        metrics.export(_status_for_metrics)
    from .._build import load_for

    try:
        # load_for() imports torch, which may call enable() again, so it runs outside the lock.
        adapter_name = load_for(settings.adapter, logger.warning)
        from .._hooks.patches import harmless
        from .._runtime import lifecycle
    except Exception as error:
        if settings.adapter != "auto":
            raise
        logger.error("watchdog: THIS PROCESS IS NOT WATCHED. %s", error)
        return
    with _switching, harmless("enable"):
        lifecycle.switch_on(dataclasses.replace(settings, adapter=adapter_name))


def disable() -> None:
    """Stops watching, and gives torch its own deadlines back."""
    with _switching:
        if session.settings is not None:
            from .._runtime import lifecycle

            lifecycle.switch_off()


def is_enabled() -> bool:
    """Returns whether the watchdog is on. It turns itself off after a fault of its own."""
    return session.settings is not None and not session.native.has_faulted()


def last_report() -> Report | None:
    """Returns the report of the latest hang error that concerned this rank, but not of a
    warning."""
    return session.last_report()


def lift_quarantine() -> None:
    """Allows reads from the GPU, calls on other groups and saves again after NCCL's abort.

    Call it only if the data that you go on with is known to be good. Replacing the failed group
    ends the quarantine too. Without a quarantine this does nothing.
    """
    if session.native is not None:
        session.native.lift_quarantine()


def fence() -> None:
    """Returns only if every collective so far has finished, and matched on all ranks.

    An optimizer step or a checkpoint after it cannot hold garbage from a failed collective. Other
    ranks need not call it. With the watchdog off, it only waits for the current GPU. So it does
    under the basic adapter, and then logs an error that says so.

    Raises:
        HangError: If one of those collectives has failed.
    """
    torch = sys.modules.get("torch")
    if session.is_running() and (report_json := session.adapter.fence()) is not None:
        from .._session.errors import error_from

        raise error_from(report_json)
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def status() -> dict[str, Any] | None:
    """Returns where each rank of the job is now, as JSON data, or None if the watchdog is off."""
    return _ask_status(with_stacks=True)


def _ask_status(*, with_stacks: bool) -> dict[str, Any] | None:
    answer = session.native.status(with_stacks) if session.is_running() else None
    return None if answer is None else dict(json.loads(answer))


def _status_for_metrics() -> dict[str, Any] | None:
    session.last_report()  # This also counts a hang that this rank has not raised.
    return _ask_status(with_stacks=False)
