"""Finds the threads that cannot end a deadlock by making a call. All others are assumed to."""

import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

from .._base.frames import innermost_frames, runs_without_gil
from .._native import Duty
from .._torch import private
from .catching import may_catch_timeout
from .known_code import code_of

_PACKAGE = __name__.partition(".")[0]  # The name differs between a checkout and an install.
# A thread that starts in one of these functions runs none of the user's code.
_HOUSEKEEPING = (
    *private.HOUSEKEEPING_CODE,
    f"{_PACKAGE}._adapters.basic.adapter:BasicAdapter._run_as_fallback",
    f"{_PACKAGE}._discovery.join:World._join",
    f"{_PACKAGE}._discovery.join:World._join_early",
    "multiprocessing.pool:Pool._handle_workers",
    "multiprocessing.queues:Queue._feed",
    "multiprocessing.resource_sharer:_ResourceSharer._serve",
    "rich.live:_RefreshThread.run",
    "rich.progress:_TrackThread.run",
    "tensorboard.summary.writer.event_file_writer:_AsyncWriterThread.run",
    "tensorboardX.event_file_writer:_EventLoggerThread.run",
    "tqdm._monitor:TMonitor.run",
    "wandb.sdk.interface.router:MessageRouter.message_loop",
    "wandb.sdk.lib.asyncio_manager:AsyncioManager._main",
    "wandb.sdk.lib.redirect:Redirect._callback",
    "wandb.sdk.lib.redirect:Redirect._emulator_write",
    "wandb.sdk.lib.redirect:Redirect._pipe_relay",
    "wandb.sdk.lib.service.service_finalizer:ServiceFinalizer._publish_queue",
    "wandb.sdk.wandb_run:RunStatusChecker.check_internal_messages",
    "wandb.sdk.wandb_run:RunStatusChecker.check_network_status",
    "wandb.sdk.wandb_run:RunStatusChecker.check_stop_status",
    "sentry_sdk.worker:BackgroundWorker._target",
)

_IsEmpty = Callable[[Mapping[str, Any]], bool]

# These pool loops run the user's tasks. Each lambda takes the loop's local variables, and returns
# whether no task is queued.
_WORKERS: dict[str, _IsEmpty] = {
    "concurrent.futures.thread:_worker": lambda own: own["work_queue"].empty(),
    "multiprocessing.pool:Pool._handle_tasks": lambda own: own["taskqueue"].empty(),
    "multiprocessing.pool:worker": lambda own: own["inqueue"].empty(),
}
# These pool loops run the user's callbacks. Each lambda returns whether no result is still due.
_COLLECTORS: dict[str, _IsEmpty] = {
    "concurrent.futures.process:_ExecutorManagerThread.run": (
        lambda own: not own["self"].pending_work_items
    ),
    "multiprocessing.pool:Pool._handle_results": lambda own: not own["cache"],
}
# The loops in _COLLECTORS wait in these functions. Anywhere else, they may be in a callback.
_WAITS_FOR_RESULT = (
    "concurrent.futures.process:_ExecutorManagerThread.wait_result_broken_or_wakeup",
    "multiprocessing.connection:_ConnectionBase.recv",
)
_STARTS_A_THREAD = ("_bootstrap", "_bootstrap_inner", "run")


def list_threads() -> list[dict[str, object]] | None:
    """Describes each thread, or returns None under torch's RPC, whose threads may run anything."""
    if private.is_rpc_running():
        return None
    frames, loops = innermost_frames(), _Loops()
    running = sys._current_frames().keys() if runs_without_gil() else frames.keys()
    return [
        {
            "ident": each.ident,
            "tid": each.native_id or 0,
            "duty": loops.duty_of(frames[each.ident]) if frames else Duty.UNKNOWN,
            "name": each.name,
            "may_catch": not frames or may_catch_timeout(frames[each.ident]),
        }
        for each in threading.enumerate()
        # We skip the calling thread, and native threads that have left Python but stay listed.
        if each.ident in running and each.ident not in (None, threading.get_ident())
    ]


class _Loops:
    """Holds the code objects of this module's tables, for the libraries that are loaded now."""

    def __init__(self) -> None:
        self._starts = {code_of(f"threading:Thread.{name}") for name in _STARTS_A_THREAD}
        self._housekeeping = set(map(code_of, _HOUSEKEEPING))
        self._workers = {code_of(path): it for path, it in _WORKERS.items()}
        self._collectors = {code_of(path): it for path, it in _COLLECTORS.items()}
        self._waits = set(map(code_of, _WAITS_FOR_RESULT))

    def duty_of(self, innermost: FrameType) -> Duty:
        stack = [frame for frame, _ in traceback.walk_stack(innermost)][::-1]
        while len(stack) > 1 and self._only_starts(stack[0]):
            del stack[0]
        loop, inner = stack[0], [frame.f_code for frame in stack[1:2]]
        if loop.f_code in self._housekeeping:
            return Duty.HOUSEKEEPING
        if not inner and _holds(self._workers, loop):
            return Duty.IDLE
        if self._waits.issuperset(inner) and _holds(self._collectors, loop):
            return Duty.HOUSEKEEPING
        return Duty.UNKNOWN

    def _only_starts(self, frame: FrameType) -> bool:
        # Sentry, which wandb brings, wraps the start of every thread, so its wrapper counts too.
        module = str(frame.f_globals.get("__name__"))
        wrapper = sys.modules.get(module) if module == "sentry_sdk.integrations.threading" else None
        return frame.f_code in self._starts or (
            wrapper is not None and frame.f_globals is vars(wrapper)
        )


def _holds(tests: Mapping[CodeType | None, _IsEmpty], loop: FrameType) -> bool:
    try:
        return loop.f_code in tests and tests[loop.f_code](loop.f_locals)
    except (AttributeError, KeyError):
        # Another version of Python may name the variables otherwise.
        return False
