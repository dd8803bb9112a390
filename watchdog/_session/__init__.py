"""Holds the state of the watchdog in this process, with its settings, errors and reports.

Importing this package imports neither torch nor the extension.
"""

from __future__ import annotations

import functools
import logging
import traceback
from collections import OrderedDict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from .._base.grouping import grouped
from .._outputs import metrics
from .._report import Report, parse_report
from .adapter import Adapter

if TYPE_CHECKING:
    from .settings import Settings

logger = logging.getLogger("collective_watchdog")
# These log each message only the first time, however often enable() or fence() is called.
warn_once, error_once = functools.cache(logger.warning), functools.cache(logger.error)

_MOST_REPORTS = 16
_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_verdict(report: Report) -> bool:
    """Returns true for a hang's report, and false for one that only makes a rank skip a step."""
    return bool(report.to_dict()["ends_job"])


class Session:
    """Holds what enable() has set up. A forked child inherits it, but is not running."""

    def __init__(self) -> None:
        # This is the extension, or None before the first enable(). Modules that load after it
        # import it as `_native` instead. Its functions do nothing while the watchdog is off.
        self.native: Any = None
        self.settings: Settings | None = None  # This is None while the watchdog is off.
        self.adapter = Adapter()
        # Hooks call this before the process makes a group, to start the watchdog in a forked rank.
        self.become_rank: Callable[[], None] = lambda: None
        # Each new HangError calls this, so that a refused save leaves no files behind.
        self.after_error: Callable[[], None] = lambda: None
        self._shielded: set[CodeType] = set()
        self._reports: OrderedDict[str, Report] = OrderedDict()

    def is_running(self) -> bool:
        return self.native is not None and bool(self.native.is_running())

    def shield(self, function: _Function) -> _Function:
        """Keeps our signal from raising in a function. The signal is repeated a second later."""
        self._shielded.add(function.__code__)
        return function

    def is_shielded(self, innermost: FrameType | None) -> bool:
        frames = traceback.walk_stack(innermost) if innermost is not None else ()
        return any(frame.f_code in self._shielded for frame, _ in frames)

    def masked(self, text: str) -> str:
        """Masks the credentials in a text that Python code is about to log or raise."""
        masked: bytes = self.native.mask_secrets(text, False)
        return masked.decode(errors="replace")

    def note_report(self, report_json: str) -> Report:
        """Parses and counts a verdict once, however often it is raised."""
        if (report := self._reports.get(report_json)) is None:
            report = parse_report(report_json)
            if not is_verdict(report):
                return report
            self._reports[report_json] = report
            metrics.count_hang(report.cause)
            if len(self._reports) > _MOST_REPORTS:
                self._reports.popitem(last=False)
        return report

    def last_report(self) -> Report | None:
        if self.native is not None and (latest := self.native.latest_report()) is not None:
            return self.note_report(latest)
        return next(reversed(self._reports.values()), None)

    def report_for(self, message: object) -> Report | None:
        """Finds the report of an error that native code has raised with only its message."""
        is_known = self.native is not None and isinstance(message, str)
        thrown = self.native.thrown_report(message) if is_known else None
        return self.last_report() if thrown is None else self.note_report(thrown)


session = Session()


def report_missing(names_and_costs: list[tuple[str, str]]) -> None:
    """Logs one line for each feature that is off because this torch lacks a private name."""
    for cost, names in grouped((cost, name) for name, cost in names_and_costs).items():
        warn_once("watchdog: this torch lacks %s, so %s", " and ".join(names), cost)
