"""Orders the failures of one run by cause, to find the one that explains the others."""

from __future__ import annotations

import dataclasses
import signal
from collections import defaultdict
from collections.abc import Iterable

from .events import Event, Kind
from .waits import has_timed_out

# The job has survived an error if more than this many lines of training progress (a step, a loss)
# follow it. A fatal error allows more, because Python flushes buffered lines as it exits.
_OUTLIVED_IF_FATAL = 200
_OUTLIVED = 2
_POLITE = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class Failures:
    def __init__(self, events: list[Event], progress: dict[str, int]) -> None:
        """Takes the events in file order, and how many lines of each file show a step or a loss."""
        self._progress = progress
        self.of: defaultdict[Kind, list[Event]] = defaultdict(list)
        self.outlived: list[Event] = []
        exits = _first_in_each_file(it for it in events if it.kind is Kind.ENDED)
        for event in events:
            is_outlived = self._is_outlived(event, exits.get(event.path))
            (self.outlived if is_outlived else self.of[event.kind]).append(event)
        self._stops = _first_in_each_file(self.of[Kind.STOPPED])
        self.waits = self._real_waits()
        self._timeouts = _first_in_each_file(filter(has_timed_out, self.waits))
        self._waiters = {it.process.rank for it in self.waits} - {None}
        self.noticed = self.of[Kind.NOTICED] + self.of[Kind.COUNTS]
        self._roots = {it.process for it in self.of[Kind.ENDED] if "root" in it.fields}
        self.kills = self._kills()
        self.errors = self._own_errors()
        self.outside = self._outside()

    def _order(self, event: Event) -> tuple[bool, bool, int]:
        """Returns a sort key for failures. torchrun's summary lists the first failure last."""
        return event.is_relayed, event.is_relayed and event.process not in self._roots, event.line

    def _is_outlived(self, event: Event, ended: Event | None) -> bool:
        if event.kind not in (Kind.ERROR, Kind.ECHO, Kind.STALL, Kind.TROUBLE, Kind.WARNING):
            return False
        if event.is_fatal and (event.process.rank is not None or event.is_relayed):
            return False
        end = ended.progress if ended and ended.follows(event) else self._progress[event.path]
        return end - event.progress > (_OUTLIVED_IF_FATAL if event.is_fatal else _OUTLIVED)

    def _real_waits(self) -> list[Event]:
        """Returns the failed waits. One that may have been caught counts only if the job failed."""
        has_failed = self.of[Kind.ENDED] or any(it.is_fatal for it in self.of[Kind.ECHO])
        return [it for it in self.of[Kind.ECHO] if it.is_fatal or has_failed]

    def is_late(self, event: Event) -> bool:
        """Returns whether the event came after the launcher began to stop the job's processes."""
        return _follows(event, self._stops)

    def _kills(self) -> list[Event]:
        """Returns the deaths by signal that neither the launcher nor a failed wait accounts for."""
        stopped = {it.process.pid for it in self.of[Kind.STOPPED]} - {0}
        may_abort = bool(self.waits or self.noticed or self.of[Kind.OVERFLOW])
        return [
            it
            for it in self.of[Kind.ENDED]
            if (it.code or -1) < 0
            and it.code not in _POLITE
            and it.process.pid not in stopped
            and it.process.rank not in self._waiters
            and not (it.code == -signal.SIGABRT and may_abort)
            and not _follows(it, self._timeouts)
        ]

    def _own_errors(self) -> list[Event]:
        errors = self.of[Kind.ERROR]
        fatal = [it for it in errors if it.is_fatal]
        dead = {it.process for it in fatal}
        unexplained = [
            it
            for it in (*self.of[Kind.ENDED], *self.of[Kind.STOPPED][:1], *fatal[-1:])
            if it.process.rank not in self._waiters and (it.code or 1) > 0
            if it.kind is Kind.ENDED or not (self.of[Kind.ENDED] or self.of[Kind.OUTSIDE])
        ]
        saw_peer_leave = bool(self.waits) and not (self._timeouts or self.kills)
        # An error that may have been caught counts only with evidence that it ended the job.
        logged = [
            it
            for it in errors
            if not it.is_fatal and it.process not in dead and it.process.rank not in self._waiters
            if (it.error and it.error.stack) or not fatal
            if saw_peer_leave or any(_may_end(it, each) for each in unexplained[:64])
        ]
        # If a rank's uncaught error is known, errors that other ranks only logged are ignored.
        is_ranked = any(it.process.rank is not None for it in fatal)
        found = sorted(fatal + ([] if is_ranked else logged), key=self._order)
        timed_out = {it.process.rank: it for it in reversed(self.waits) if has_timed_out(it)}
        return [it for it in found if not self._is_consequence(it, timed_out)]

    def _is_consequence(self, error: Event, timed_out: dict[int | None, Event]) -> bool:
        rank = error.process.rank
        if self.is_late(error) and (self.kills or self._timeouts or self.of[Kind.OUTSIDE]):
            return True
        if rank is None:
            return _follows(error, self._timeouts)
        return rank in timed_out and error.follows(timed_out[rank])

    def _outside(self) -> Event | None:
        """Returns the event by which a scheduler or a person ended the job, if that came first."""
        endings = self.of[Kind.OUTSIDE]
        firsts = _first_in_each_file(endings)
        exits = (it for it in self.of[Kind.ENDED] if it.code not in _POLITE and it.path in firsts)
        echoes = (it for it in self.waits if it.path in firsts)
        failures = (
            *self.errors,
            *self.kills,
            *self._timeouts.values(),
            *self.noticed,
            *self.of[Kind.STALL],
        )
        if not all(_follows(it, firsts) for it in (*failures, *exits, *echoes)):
            return None
        return max(endings, key=lambda it: "why" in it.fields, default=None)

    def culprits(self) -> list[Event]:
        """Returns the errors or the kills that came first. Any others may follow from them."""
        firsts = _first_in_each_file(sorted(self.errors + self.kills, key=self._order))
        types = {it.error.type for it in firsts.values() if it.error}
        if not types:
            return self.kills
        errors = [it for it in self.errors if it.error and it.error.type in types]
        return errors + self._exits_with(errors)

    def _exits_with(self, errors: list[Event]) -> list[Event]:
        """Attributes an error without a rank to the processes that exited with a fitting code, if
        all errors without a rank are of one type."""
        unranked = [it for it in self.errors + self.waits if it.process.rank is None]
        unranked = [it for it in unranked if "launcher" not in it.fields]
        if not unranked or not {*map(id, unranked)} <= {*map(id, errors)}:
            return []
        error = unranked[0]
        if (
            len({it.error and it.error.type for it in unranked}) > 1
            or not error.process.is_anonymous
        ):
            return []
        known = self._waiters | {it.process.rank for it in self.errors} - {None}
        code = 1 if error.error and error.error.type else -signal.SIGABRT
        exits = [
            it for it in self.of[Kind.ENDED] if it.code == code and it.process.rank not in known
        ]
        return [dataclasses.replace(error, process=it.process) for it in exits]


def _may_end(error: Event, ending: Event) -> bool:
    ranks = {error.process.rank, ending.process.rank} - {None}
    return len(ranks) < 2 and not error.follows(ending)


def _first_in_each_file(events: Iterable[Event]) -> dict[str, Event]:
    firsts: dict[str, Event] = {}
    for event in events:
        firsts.setdefault(event.path, event)
    return firsts


def _follows(event: Event, firsts: dict[str, Event]) -> bool:
    return event.path in firsts and event.follows(firsts[event.path])
