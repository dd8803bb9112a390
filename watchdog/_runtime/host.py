"""Answers the calls that csrc/python/python_host.cpp makes into Python."""

import contextlib
import inspect
import json
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from .. import _native as native
from .._adapters.communicator import abort
from .._base.frames import innermost_frames
from .._devices.client import connect_to_device_reader
from .._hooks import cuda, files, saves
from .._hooks.nccl_profiler import meet_on_nccl
from .._inspect import known_code, ray
from .._inspect.inner_waits import inner_waits
from .._inspect.threads import list_threads
from .._rescue import rescuing
from .._session import errors, logger, session
from .rank_context import cached_line, rank_context

# The extension looks these up here, beside the functions that this module defines.
__all__ = [
    "abort",
    "cached_line",
    "connect_to_device_reader",
    "errors",
    "inner_waits",
    "meet_on_nccl",
    "rank_context",
]

# SIGURG is ignored by default, so one that arrives late does no harm, and no framework uses it.
_SIGNAL = signal.SIGURG


def main_thread() -> int:
    """Returns the main thread's true ident. Under gevent, `threading` has a greenlet's number
    instead, so we take the oldest thread, which Python lists last."""
    known, running = threading.main_thread().ident, list(sys._current_frames())
    return known if known is not None and known in running else running[-1]


def _runs_greenlets() -> bool:
    """Detects gevent, under which our exception could land in its hub and be swallowed."""
    return threading.get_ident() not in sys._current_frames()


def set_signal_handler(wanted: bool) -> None:
    """Lets the extension interrupt the main thread, unless somebody else has the signal."""
    if threading.current_thread() is threading.main_thread():
        if wanted and native.is_signal_free() and not _runs_greenlets():
            signal.signal(_SIGNAL, _raise_verdict)
        elif not wanted and _owns_signal():
            signal.signal(_SIGNAL, signal.SIG_DFL)
    native.set_handles_signal(wanted and _owns_signal())


def _owns_signal() -> bool:
    """Returns whether Python would run our handler for the signal, and could raise from it."""
    return signal.getsignal(_SIGNAL) is _raise_verdict and not _runs_greenlets()


def prepare_for_abort() -> None:
    with _visiting():
        files.prepare_quarantine()
        saves.guard()
    if not _owns_signal():
        native.set_handles_signal(False)


def _raise_verdict(number: int, frame: FrameType | None) -> None:
    if session.is_shielded(frame):
        return
    if ray.is_idle(frame):
        native.deflect_interrupt()
        return
    if native.defer_interrupt():
        return  # The thread is saving a checkpoint. The extension signals again after that.
    native.hold_interrupt()  # This call waits while other ranks are still saving a checkpoint.
    if (report_json := native.take_interrupt()) is not None:
        raise errors.error_for_interrupt(report_json)


def must_be_forced(ident: int) -> bool:
    """Returns whether a thread needs an asynchronous exception, as our signal cannot raise in
    it."""
    if _runs_greenlets():
        return False
    if ident != main_thread():
        return True
    if ray.is_idle(innermost_frames().get(ident)):
        native.deflect_interrupt()
        return False
    return not (_owns_signal() and native.can_signal_main_thread())


def is_in_task(ident: int) -> bool:
    return ray.runs_users_code(innermost_frames().get(ident))


def threads() -> list[dict[str, object]] | None:
    known_code.tell_extension()
    return list_threads()


@contextlib.contextmanager
def _visiting() -> Iterator[None]:
    """Removes the calling native thread from `threading`, which would otherwise list it for
    ever."""
    try:
        yield
    finally:
        threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]


def log(text: bytes, event: str, report_json: str, is_printed: bool) -> None:
    if is_printed and not logger.hasHandlers():
        return  # The text is already on stderr, where logging's last resort would repeat it.
    # A broken log handler must not turn the watchdog off.
    with _visiting(), contextlib.suppress(Exception):
        if is_printed and _logs_to_console():
            text = text.partition(b"\n")[0]
        logger.log(
            logging.ERROR if is_printed else logging.WARNING,
            "watchdog: %s",
            text.decode(errors="replace"),
            extra={"event": event, "report": json.loads(report_json)} if event else None,
        )


def _logs_to_console() -> bool:
    handlers: list[logging.Handler] = []
    each: logging.Logger | None = logger
    while each is not None:
        handlers += each.handlers
        each = each.parent if each.propagate else None
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return any(isinstance(it, logging.StreamHandler) and it.stream in consoles for it in handlers)


def rescue(report_json: str) -> None:
    if session.settings is None or (callback := session.settings.on_hang) is None:
        return
    began, limit = time.monotonic(), session.settings.on_hang_timeout
    with _visiting():
        try:
            report = session.note_report(report_json)
            with cuda.unstuck_stream(report), rescuing(report, began, limit):
                callback(report) if _takes_an_argument(callback) else callback()
        except BaseException:
            logger.exception("watchdog: the on_hang callback failed")


def _takes_an_argument(callback: Callable[..., object]) -> bool:
    try:
        inspect.signature(callback).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some built-ins have no signature.
        pass
    return True
