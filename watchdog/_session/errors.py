"""Defines the exceptions, and makes them from reports."""

import functools
import sys
import threading
import traceback
from typing import Any

from torch.distributed import DistBackendError, DistError

from .._report import Report
from . import session


class HangError(DistError):
    """The job cannot go on, and `report` says why."""

    report: Report

    def __init__(self, message: str | None = None, report: Report | None = None) -> None:
        # Native code can pass only the text, or nothing at all to a thread that it interrupts.
        if message is None and session.native is not None:
            # This call waits while other ranks are still saving a checkpoint.
            session.native.hold_interrupt()
            # This error may be the asynchronous one that the main thread was due, so we mark that
            # as raised.
            if threading.current_thread() is threading.main_thread():
                session.native.take_interrupt()
        report = report or session.report_for(message)
        if message is None:
            message = report.message if report else "the job hangs"
        # We pass two arguments, because Accelerate and Lightning retry with a smaller batch after a
        # one-argument RuntimeError that quotes a peer's "CUDA out of memory".
        super().__init__(message, report)
        self.report = report  # type: ignore[assignment]
        session.after_error()

    def __str__(self) -> str:
        return str(self.args[0])


class MismatchError(HangError):
    """Ranks made calls that do not fit each other."""


class DeadlockError(HangError):
    """Ranks wait for each other in a cycle."""


class PeerError(HangError):
    """A rank that is needed has finished, has crashed or is lost."""


class StallError(HangError):
    """A rank is alive, but has been elsewhere for too long."""


class TransportError(HangError):
    """All ranks made the same call, and it does not finish."""


class RendezvousError(HangError):
    """A group or a communicator cannot be set up."""


for _class in (HangError, *HangError.__subclasses__()):
    _class.__module__ = "watchdog"  # Tracebacks and pickles then use the public name.


def _as_backend_error(ours: type[HangError]) -> type[HangError]:
    members = {"__module__": "watchdog", "__reduce__": _reduce}
    return type(ours.__name__, (ours, DistBackendError), members)


def _reduce(error: HangError) -> tuple[Any, ...]:
    """Pickles an error that has two base classes. The second is kept only if it is torch's, because
    the process that unpickles may not have it."""
    ours, theirs = type(error).__bases__
    return also_of_class, (ours(*error.args), theirs if issubclass(theirs, DistError) else ours)


# A call on NCCL raises these, because torch's own error for it is a DistBackendError.
AS_BACKEND_ERRORS = {each.__name__: _as_backend_error(each) for each in HangError.__subclasses__()}


def _error_of(report_json: str, more: str) -> HangError:
    report = session.note_report(report_json)
    error_class: type[HangError] = globals()[dict(session.native.causes())[report.cause]]
    return error_class(report.message + more, report)


def error_from(report_json: str, replaced: BaseException | None = None) -> HangError:
    """Makes a report's error. It takes on the class and text of `replaced`, so that handlers
    match."""
    if replaced is None:
        return _error_of(report_json, "")
    owner = "Torch" if _is_torchs(replaced) else "The library"
    text = " ".join(str(replaced).partition("\nException raised from")[0].split())
    error = also_of_class(
        _error_of(report_json, f"\n{owner}'s error: {session.masked(text)}"), type(replaced)
    )
    vars(error).update(vars(replaced) | vars(error))
    if isinstance(error, OSError) and isinstance(replaced, OSError):
        error.errno = replaced.errno
    return error


def error_for_interrupt(report_json: str) -> HangError:
    """Makes the error that our signal handler raises in the main thread."""
    # A call that ignores signals may just have ended with torch's error, which ours would hide.
    if (handled := sys.exc_info()[1]) is not None and _is_torchs(handled):
        return error_from(report_json, handled)
    return _error_of(report_json, session.adapter.torchs_text())


def _is_torchs(error: BaseException) -> bool:
    """Returns whether torch.distributed has raised this error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = str(frames[-1].f_globals.get("__name__")) if frames else ""
    is_theirs = isinstance(error, DistError) or module.startswith("torch.distributed.")
    return is_theirs and isinstance(error, RuntimeError) and not isinstance(error, HangError)


def refuse_in_quarantine(refused: str, also: type[Exception] = HangError) -> None:
    """Raises if an NCCL abort may have spoiled tensors. The message says "refused to" and then
    `refused`, such as "save". The error is of the class `also` too."""
    if refusal := session.native.refusal(refused):
        report_json, line = refusal
        raise also_of_class(_error_of(report_json, "\n" + line), also)


def also_of_class(error: HangError, theirs: Any) -> HangError:
    if theirs in type(error).__mro__:
        return error
    ours: Any = type(error)
    both = _derived_from(ours, theirs)
    made = both.__new__(both)
    made.args, made.report = error.args, error.report
    return made


@functools.cache
def _derived_from(ours: type[HangError], theirs: type[BaseException]) -> type[HangError]:
    built_in: Any = next(each for each in theirs.__mro__ if each.__module__ == "builtins")
    members = {
        "__module__": "watchdog",
        # We call the built-in's __new__, as the other class's may want other arguments.
        "__new__": lambda both, *_: built_in.__new__(both),
        "__init__": lambda *_: None,
        "__reduce__": _reduce,
    }
    both: type[HangError]
    try:
        both = type(ours.__name__, (ours, theirs), members)
        both.__new__(both)
    except TypeError:  # A native class may refuse to be subclassed or made this way.
        return ours
    return both
