"""Tells a process's own error from one that only passes on another's."""

from __future__ import annotations

import re

from ..._torch.flight_recorder import Stack
from ..model import Crash
from ..stacks import wait_in
from .events import Kind

_ECHO_TYPE = re.compile(r"(?:RuntimeError|TimeoutError|Dist\w*Error|HorovodInternalError|^)$")
# An error that only results from another process's failure has one of these texts. A text ends in
# `.*` only where its words are a backend's alone, and its details vary.
_ECHO_TEXTS = (
    r"\[\S*gloo/transport\S*\] .*(?:by (?:remote )?peer|[Tt]imed? ?out|closed|pipe|refused).*",
    r"Gloo connectFullMesh failed.*|Application timeout caused pair closure",
    r"Ranks? [\d, ]+ (?:failed to pass|successfully reached) monitoredBarrier.*",
    r"Watchdog caught collective.*|Found key in store: .*|Detected mismatch between collectives.*",
    r"NCCL [Ee]rror.*(?:remote process exited|unhandled system error|internal error).*",
    r"NCCL communicator was aborted(?: on rank \d+)?",
    r"\[name=\w+\] Operation timed out after .*",
    r"NCCL operation timed out|Operation timed out after \d+ ?(?:ms|seconds)",
    r"Connection (?:closed|reset) by peer|Broken pipe|[Ss]ocket Timeout",
    r"[Ff]ailed to recv, got \d+ bytes.*|wait timeout after \d+ms, keys: .*",
    r"Timed out (?:after \d+ seconds waiting for clients|initializing process group in store).*",
    r"The client socket has (?:timed out after|failed to connect to) .*",
    r"Horovod has been shut down",
)
# Torch may put tags and the call that failed before the text, and advice after it.
_ECHO_TEXT = re.compile(
    r"(?:\[(?!Errno)[^\]]*\]:? ?)*"
    r"(?:is setting up NCCL communicator .*? got error: |NCCL comm.*? reason for failure was: )?"
    rf"(?:\[Rank \d+\] )?(?:{'|'.join(_ECHO_TEXTS)})"
    r"(?:\. This (?:may indicate|was caused by) .*|\W*)"
)
_RELAYS = re.compile(
    r"ChildFailedError|Process(?:Raised|Exited)Exception|Ray(?:Task|Actor)Error|ActorDiedError"
)
_WORKER_SIGNALLED = re.compile(r"DataLoader worker .* signal: (Hangup|Interrupt|Terminated)")
_LAUNCHER = re.compile(r"/distributed/(launch|run\.py)|\b(accelerate/commands|deepspeed/launcher)/")


def is_launchers(stack: Stack) -> bool:
    return any(
        _LAUNCHER.search(it.file) or (it.function == "join" and it.file.endswith("/spawn.py"))
        for it in stack
    )


def kind_of(error: Crash) -> Kind | None:
    """Classifies an exception. Returns None for a launcher's report that a process failed."""
    name = error.type.rpartition(".")[2]
    if name in ("KeyboardInterrupt", "SignalException") or _WORKER_SIGNALLED.match(error.text):
        return Kind.OUTSIDE
    if _RELAYS.match(name) or (name == "CalledProcessError" and is_launchers(error.stack)):
        return None
    if name == "DistStoreError" or name.startswith("Rendezvous"):
        # Our RendezvousError has such a name too, and is no mere result of a peer's failure.
        return Kind.ERROR if "watchdog." in error.type else Kind.ECHO
    if (origin := error.stack[0] if error.stack else None) is not None:
        # A library's communication layer, such as vLLM's, times out while it waits for a peer.
        if name == "TimeoutError" and "/distributed/" in origin.file:
            return Kind.ECHO
        # The user's own `raise` is no backend's error, however similar its words are.
        if origin.is_users and origin.text.startswith("raise "):
            return Kind.ERROR
    # If the stack is in a collective, the text need only start like torch's, because another
    # process may have written more on the same line.
    matches = _ECHO_TEXT.match if wait_in(error.stack) else _ECHO_TEXT.fullmatch
    return Kind.ECHO if _ECHO_TYPE.match(name) and matches(error.text) else Kind.ERROR
