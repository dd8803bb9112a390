"""Takes this rank through the rounds of votes that csrc/core/model/vote.h describes."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Mapping, Sequence

from .. import _native as native
from .._inspect.exceptions import Description
from .._report import parse_report
from .._session import session
from .._session.errors import HangError, error_from
from .._torch import private

# The share of skipped steps is taken over this many.
WINDOW = 100
_UNSKIPPED = Description(type="an error that could not be skipped", text="", stack=[])
# These are the ids of a vote's facts. The second is unequal only if a rank does not vote.
_LEFT_OUT, _HAS_VOTED = 1, 2


class MissedStepError(RuntimeError):
    """This rank has come to a block's end without an update that other ranks make in it."""


class Agreement:
    """Holds what lasts from step to step, for as long as the default group does."""

    def __init__(self) -> None:
        world = private.DEFAULT_GROUP.get()
        self._world = weakref.ref(world) if world is not None else None
        self.size = world.size() if world is not None else 1
        self._round = 1
        self._is_unfinished = False  # The last step has been neither completed nor skipped.
        self.broken = ""  # This says why the ranks can take no more steps together.
        self.skips: collections.deque[bool] = collections.deque(maxlen=WINDOW)
        self.skips_in_a_row = 0
        self.checked: set[tuple[int, ...]] = set()  # These lists of parts are known to be safe.

    def is_for(self, world: object) -> bool:
        return (
            world is None if self._world is None else world is not None and self._world() is world
        )

    def rejoin(self) -> None:
        """Lets a job that has caught a step's exception go on only if all ranks have done so."""
        if self._is_unfinished and not self.broken:
            self.open()
            try:
                self._leave(native.Stance.ABANDONED, _UNSKIPPED, lambda _: True)
            finally:
                native.close_step()
        if self.broken:
            raise _apart(self.broken)

    def open(self) -> None:
        if (report := native.open_step(self._round, self.size)) is not None:
            raise error_from(report)
        self._is_unfinished = True

    def finish(self, *, skipped: bool) -> None:
        self._is_unfinished = False
        self.skips.append(skipped)
        self.skips_in_a_row = self.skips_in_a_row + 1 if skipped else 0

    def await_calls(self) -> bool:
        """Waits for this rank's calls. Returns False if the step is doomed."""
        return not _is_doomed(native.await_step_calls())

    def commit(self, left_out: int) -> bool:
        """Returns whether the step takes effect. If not, this rank must leave it, and then skip.

        `left_out` stands for the optimizers that this rank does not run, and is 0 if it runs all.
        """
        outcome = native.commit_step(self._round, (left_out, 1), self.size)
        if outcome is None:
            self._round += 1
            return True
        if self._count(outcome).ruling == native.Ruling.CHECK:
            if left_out and _LEFT_OUT in outcome.unequal and _HAS_VOTED not in outcome.unequal:
                raise MissedStepError("other ranks run an optimizer that this one has left out")
            # The calls may differ in a legal way, which only the diagnosis can tell.
            if (report := session.adapter.fence()) is not None:
                raise error_from(report)
            outcome = self._vote(native.Stance.READY)
        return not _is_doomed(outcome)

    def skip(self, cause: Description, may_skip: Callable[[HangError], bool]) -> native.Outcome:
        """Waits until all ranks have left the step."""
        outcome = self._leave(native.Stance.FAILED, cause, may_skip)
        native.close_step()
        return outcome

    def confirm(self, fingerprints: Sequence[Mapping[str, int]]) -> list[int]:
        """Waits until all ranks have recovered from a skip, and compares their state.

        A fingerprint has an "id", and a "hash" of something that its "members" must have alike.
        Returns the "id" of each one whose hash differs between the ranks.
        """
        self.open()
        outcome = self._vote(native.Stance.REPAIRED, fingerprints)
        if outcome.ruling not in (native.Ruling.COMMIT, native.Ruling.CHECK):
            raise error_from(outcome.report) if outcome.report else _apart("the watchdog is off")
        return outcome.unequal

    def _vote(
        self, stance: native.Stance, fingerprints: Sequence[Mapping[str, int]] = ()
    ) -> native.Outcome:
        return self._count(native.cast_vote(self._round, stance, None, fingerprints))

    def _count(self, outcome: native.Outcome) -> native.Outcome:
        if outcome.ruling in (native.Ruling.COMMIT, native.Ruling.CHECK):
            self._round += 1
        elif outcome.ruling == native.Ruling.SPLIT and not outcome.is_verdict:
            raise self._break(outcome)
        return outcome

    def _leave(
        self, stance: native.Stance, cause: Description, may_skip: Callable[[HangError], bool]
    ) -> native.Outcome:
        while (outcome := native.cast_vote(self._round, stance, cause, ())).is_verdict:
            error = error_from(outcome.report)
            if (
                outcome.ruling == native.Ruling.SPLIT
                or not is_curable(error)
                or not may_skip(error)
            ):
                raise error
        wanted = native.Ruling.SKIP if stance == native.Stance.FAILED else native.Ruling.RESUME
        if outcome.ruling != wanted:
            raise self._break(outcome)
        self._round += 2  # Leaving a step takes a second number in the barriers' count.
        return outcome

    def _break(self, outcome: native.Outcome) -> RuntimeError:
        self.broken = "some ranks have gone on without this one"
        if outcome.report:
            self.broken = parse_report(outcome.report).message
        return _apart(self.broken)


_current: Agreement | None = None


def of_this_world() -> Agreement:
    global _current
    if _current is None or not _current.is_for(private.DEFAULT_GROUP.get()):
        _current = Agreement()
    return _current


def is_curable(error: HangError) -> bool:
    """Returns whether the error leaves all ranks alive, and their watchdogs able to vote."""
    return error.report is not None and error.report.cause in (
        "mismatch",
        "deadlock",
        "stalled",
        "transport",
    )


def _is_doomed(outcome: native.Outcome) -> bool:
    if outcome.is_verdict:
        raise error_from(outcome.report)
    return outcome.ruling in (native.Ruling.DOOMED, native.Ruling.STOP)


def _apart(reason: str) -> RuntimeError:
    return RuntimeError(f"watchdog: the ranks cannot take the same steps, because {reason}")
