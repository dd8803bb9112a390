"""The exceptions."""

from __future__ import annotations

from torch.distributed import DistError

from . import _state
from ._report import Report


class HangError(DistError):
    """The job cannot go on, and `report` says why."""

    __module__ = "watchdog"

    report: Report

    def __init__(self, message: str | None = None, report: Report | None = None) -> None:
        # Native code can pass only the text, or nothing at all to a thread that it interrupts.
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


def error_from(report_json: str) -> HangError:
    report = _state.note_report(report_json)
    error_class: type[HangError] = globals()[dict(_state.native.causes())[report.cause]]
    return error_class(report.message, report)
