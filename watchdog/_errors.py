"""The exceptions."""

from __future__ import annotations

import functools
from typing import Any

from torch.distributed import DistError

from . import _state
from ._report import Report


class HangError(DistError):
    """The job cannot go on, and `report` says why."""

    __module__ = "watchdog"

    report: Report

    def __init__(self, message: str | None = None, report: Report | None = None) -> None:
        # Native code can pass only the text, or nothing at all to a thread that it interrupts.
        if message is None and _state.native is not None:
            _state.native.hold_interrupt()  # Other ranks may still be saving.
        report = report or _state.report_for(message)
        if message is None:
            message = report.message if report else "the job hangs"
        # Two arguments: Accelerate and Lightning take a RuntimeError with one that quotes a peer's
        # "CUDA out of memory" as a reason to retry with a smaller batch.
        super().__init__(message, report)
        self.report = report  # type: ignore[assignment]

    def __str__(self) -> str:
        return str(self.args[0])


class MismatchError(HangError):
    """Ranks made calls that do not fit each other."""

    __module__ = "watchdog"


class DeadlockError(HangError):
    """Ranks wait for each other in a cycle."""

    __module__ = "watchdog"


class PeerError(HangError):
    """A rank that is needed has finished, has crashed or is lost."""

    __module__ = "watchdog"


class StallError(HangError):
    """A rank is alive, but has been elsewhere for too long."""

    __module__ = "watchdog"


class TransportError(HangError):
    """All ranks made the same call, and it does not finish."""

    __module__ = "watchdog"


class RendezvousError(HangError):
    """A group or a communicator cannot be set up."""

    __module__ = "watchdog"


def error_from(report_json: str, replaced: BaseException | None = None) -> HangError:
    """In place of a library's error it has that one's class too, so that its handlers still run."""
    report = _state.note_report(report_json)
    error_class: type[HangError] = globals()[dict(_state.native.causes())[report.cause]]
    if replaced is None:
        return error_class(report.message, report)
    error = also_of_class(error_class(report.message, report), type(replaced))
    vars(error).update(vars(replaced) | vars(error))
    if isinstance(error, OSError) and isinstance(replaced, OSError):
        error.errno = replaced.errno
    return error


def also_of_class(error: HangError, theirs: Any) -> HangError:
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
        "__new__": lambda both, *_: built_in.__new__(both),  # Theirs may want other arguments.
        "__init__": lambda *_: None,
        "__reduce__": lambda error: (ours, error.args),
    }
    both: type[HangError]
    try:
        both = ours if issubclass(ours, theirs) else type(ours.__name__, (ours, theirs), members)
        both.__new__(both)
    except TypeError:  # An extension's class need not allow either.
        return ours
    return both
