"""Keeps runs apart: those that follow each other in one log, and those of different files."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..._base.durations import LOG_CLOCKS_MAY_DIFFER
from ..model import Evidence
from .events import Event, Kind, Process
from .prefixes import clock_of, writer_of_line

_PROGRESS = re.compile(r"(?:loss|step|iter|iteration|epoch|throughput)\W{1,8}\d")
_RUN_NUMBER = re.compile(r"(?:slurm-|/attempt_|\.[oe](?=\d{4}))(\d{1,12})")
_RESUMED = 20  # If this many lines show a step or a loss after the job's end, a new run has begun.
# We stop looking for new processes in a log after this many lines in a row from known ones.
_PATIENCE = 5000
_ENDINGS = (Kind.ENDED, Kind.OUTSIDE)
_LATEST_COUNTS = (Kind.STACK, Kind.STALL, Kind.WARNING)


@dataclass
class Run:
    # Repeats of an event share one key.
    events: dict[Hashable, Event] = field(default_factory=dict)
    # This maps each process to the number of the last line that it wrote.
    writers: dict[Process, int] = field(default_factory=dict)
    claims: dict[Hashable, Event] = field(default_factory=dict)
    world_size: int = 0
    is_folded: bool = False
    began: int | None = None
    starts: dict[Hashable, Event] = field(default_factory=dict)  # The key is the launcher's node.
    is_over: bool = False  # A process of this run has failed or ended.

    def keep(self, key: Hashable, event: Event) -> None:
        self.events[key] = event
        self.is_over |= event.is_fatal or event.kind in (*_ENDINGS, Kind.SUCCEEDED)
        if event.kind is Kind.STARTED:
            self.starts[event.process.node] = event

    def failures(self) -> list[Event]:
        found = (it for it in self.events.values() if it.is_fatal or it.kind in _ENDINGS)
        return sorted(found, key=lambda it: it.line)

    def contradicted_by(self, event: Event) -> Event | None:
        """Returns an earlier event that cannot be of the same run, as a rank fails only once."""
        earlier = self.claims.get(event.claim[0]) if event.claim else None
        return earlier if earlier and earlier.claim != event.claim else None


class Log:
    """Holds the latest run of one file, and how the runs before it ended."""

    def __init__(self, path: str, modified: float) -> None:
        self.path, self.modified, self.run = path, modified, Run()
        self.earlier: list[Event] = []  # These are the first failures of a few earlier runs.
        self.progress = 0
        self.ends_well = False  # The last line so far is a launcher's report of success.
        self.has_news = False  # The present block has had more than warnings and caught errors.
        self._ending: Event | None = None
        # This is the line of the last ending after which ranks were active again, where a new run
        # may have begun.
        self._gap = 0
        self._progress_since_ending = 0
        self._patience = _PATIENCE
        self._warning: Event | None = None
        self._timed_out: set[int | None] = set()  # These ranks have logged a call's timeout.

    @property
    def is_listening(self) -> bool:
        return self._patience > 0

    @property
    def is_of_a_job(self) -> bool:
        return bool(self.run.events or self.progress or self.run.writers.keys() - {Process()})

    def pass_over(self, block: str) -> None:
        self.ends_well &= not block.strip()
        if _shows_progress(block[:4000]):
            self.progress += 1000
            self._progress_since_ending += 1000

    def hear(self, line: str, number: int) -> None:
        """Notes that the line's writer is alive, for a line that holds no known message."""
        self.ends_well = False
        if self._patience > 0:
            writer = writer_of_line(line)
            self._patience = self._patience - 1 if writer in self.run.writers else _PATIENCE
            self.run.writers[writer] = number
            Evidence.check_size(len(self.run.writers) // 4)
        if not _shows_progress(line[:400]):
            return
        self.progress += 1
        if self.run.began is None and self._patience > 0:
            self.run.began = clock_of(line[:400])
        if self._ending and self._progress_since_ending < _RESUMED:
            self._progress_since_ending += not _is_before(clock_of(line[:400]), self._ending)

    def add(self, event: Event) -> None:
        event.path, event.progress, event.warning = self.path, self.progress, self._warning
        self.ends_well = event.kind is Kind.SUCCEEDED
        is_caught = event.error is not None and not event.is_fatal
        if not is_caught and event.kind not in (Kind.TROUBLE, Kind.WARNING):
            self.has_news = True
            self._look_for_new_run(event)
        run = self.run
        detail = (event.error and event.error.type, event.code, *event.fields, self._gap)
        if event.kind is Kind.STACK and event.process.is_anonymous:
            detail = (event.line,)
        # Torch also names a group when a peer times out. We keep apart the one that it names after
        # this rank's own timeout.
        if "work" in event.fields:
            self._timed_out.add(event.process.rank)
        elif event.kind is Kind.GROUP:
            detail = (*detail, event.process.rank in self._timed_out)
        key = event.kind, event.process, None if is_caught else (event.is_fatal, detail)
        known = run.events.get(key)
        is_outdated = known and not known.is_fatal and known.progress < self.progress
        if known is None or is_caught or is_outdated or event.kind in _LATEST_COUNTS:
            run.keep(key, event)
            Evidence.check_size(len(run.events) // 16)
        elif known.line == event.line:
            known.led_to = event.led_to
        if event.kind is Kind.WARNING:
            self._warning, event.warning = event, None
        if event.claim:
            run.claims.setdefault(event.claim[0], event)

    def _look_for_new_run(self, event: Event) -> None:
        is_activity = event.kind is Kind.STOPPED or (event.is_fatal and not event.is_relayed)
        if self._ending and is_activity:
            self._gap = self._ending.line
        if event.kind is Kind.STARTED:
            if self._is_relaunch(event):
                self._begin_run(event.line - 1)
            self.run.began = self.run.began or event.clock
        elif (earlier := self.run.contradicted_by(event)) is not None:
            self._begin_run(self._gap if self._gap >= earlier.line else event.line - 1)
        elif self._ending and self._progress_since_ending >= _RESUMED and not event.is_relayed:
            self._begin_run(self._ending.line)
        if event.kind in _ENDINGS:
            event.clock = event.clock or (self._ending.clock if self._ending else None)
            self._ending, self._progress_since_ending, self._patience = event, 0, _PATIENCE

    def _is_relaunch(self, start: Event) -> bool:
        """Returns whether this start begins a new run, and is not just another node's launcher."""
        ended = self._ending.clock if self._ending else None
        if ended and start.clock and not ended <= start.clock <= ended + LOG_CLOCKS_MAY_DIFFER:
            return start.clock > ended  # A requeued job may start on other nodes.
        if (own := self.run.starts.get(start.process.node)) is None:
            return self.run.is_over and not self.run.starts
        return self.run.is_over or own.progress < self.progress

    def _begin_run(self, after: int) -> None:
        old = self.run
        self.earlier += [it for it in old.failures() if it.line <= after][:1]
        del self.earlier[1:-2]
        self.run = Run(
            writers={writer: line for writer, line in old.writers.items() if line > after},
            claims={key: it for key, it in old.claims.items() if it.line > after},
        )
        for key, event in old.events.items():
            if event.line > after:
                self.run.keep(key, event)
        self._ending, self._warning, self._patience = None, None, _PATIENCE


def _shows_progress(text: str) -> bool:
    return "it/s" in text or "s/it" in text or _PROGRESS.search(text.lower()) is not None


def _is_before(clock: int | None, event: Event) -> bool:
    return clock is not None and event.clock is not None and clock < event.clock


def latest_run(logs: list[Log], oldest: float) -> tuple[list[Log], list[Log]]:
    """Returns the logs of the latest run and the others, such as those written before `oldest`."""
    of_jobs = [log for log in logs if log.is_of_a_job]
    has_clocks = all(_last_clock(log) for log in of_jobs)
    of_jobs.sort(key=lambda it: (_number(it), has_clocks and _last_clock(it), it.modified))
    number = max(map(_number, of_jobs), default=-1)
    others = {log for log in logs if 0 <= _number(log) < number}
    latest = Run()
    for log in reversed(of_jobs):
        failures = log.run.failures()
        is_stale = log.modified < oldest
        # A process that failed before a run began cannot have been part of that run.
        is_over = (
            bool(failures) and 0 < _last_clock(log) < (latest.began or 0) - LOG_CLOCKS_MAY_DIFFER
        )
        if log in others or is_stale or is_over or any(map(latest.contradicted_by, failures)):
            others.add(log)
            continue
        latest.claims |= {
            key: it for key, it in log.run.claims.items() if it.is_relayed or it.error
        }
        latest.began = min(filter(None, (latest.began, log.run.began)), default=None)
    return [it for it in logs if it not in others], [it for it in of_jobs if it in others]


def _number(log: Log) -> int:
    """Returns the number of the job or of the attempt, if the file's path has one."""
    numbers = _RUN_NUMBER.findall(os.sep + log.path)
    return int(numbers[-1]) if numbers else -1


def _last_clock(log: Log) -> int:
    return max([log.run.began or 0, *(it.clock or 0 for it in log.run.events.values())])
