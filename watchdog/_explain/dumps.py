"""Gives each rank its Flight Recorder dumps, and leaves out those of earlier runs."""

from __future__ import annotations

import linecache
import math
import os
from collections.abc import Sequence

from .._base.durations import CALL_MAY_BE_HEALTHY, CLOCKS_MAY_DIFFER
from .._outputs.terminal import CommandError
from .._reports.phrases import counted
from .._torch.flight_recorder import Call, Frame, Group, Signature, Stack
from .inputs import Input
from .model import Evidence
from .names import family_of, ranks_of_dumps

_MOST_CALLS_AHEAD = 8


class Dumps:
    """Keeps one copy of whatever the dumps share, since ranks mostly record the same calls."""

    def __init__(self) -> None:
        self._groups: dict[str, list[Group]] = {}  # The key is the file's name.
        self._modified: dict[str, float] = {}
        self._damaged: list[str] = []
        self._members: dict[Sequence[int] | None, Sequence[int] | None] = {}
        self._signatures: dict[Signature, Signature] = {}
        self._stacks: dict[Stack, Stack] = {}

    @property
    def modified(self) -> float:
        return max(self._modified.values(), default=0)

    def add(self, file: Input, groups: list[Group]) -> None:
        for group in groups:
            group.members = self._members.setdefault(group.members, group.members)
            group.calls = [self._shared(call) for call in group.calls]
        self._groups[file.name], self._modified[file.name] = groups, file.modified

    def add_damaged(self, path: str) -> None:
        self._damaged.append(path)

    def hand_over(self, oldest: float, evidence: Evidence) -> None:
        """Adds the dumps to the evidence, but for those of earlier runs or older than `oldest`."""
        families = set(map(family_of, self._groups))
        damaged = [path for path in self._damaged if family_of(path) in families]
        ranks = ranks_of_dumps([*self._groups, *damaged])
        if unnamed := [path for path in self._groups if path not in ranks]:
            raise CommandError(
                f"{unnamed[0]} is a dump, but its name does not say of which rank, and nothing in "
                "it does. End its name with the rank, as in trace_3."
            )
        stale = self._of_earlier_runs(ranks, oldest)
        evidence.other_runs += stale
        for path in stale:
            del self._groups[path]
        chosen = self._one_for_each_backend(ranks)
        for path in chosen:
            own = evidence.rank(ranks[path])
            own.groups += self._groups[path]
            own.has_dump = bool(own.groups)
        for path in filter(ranks.__contains__, damaged + stale) if chosen else ():
            evidence.rank(ranks[path]).is_excused = True
        if evidence.has_dumps:
            evidence.read.append(counted(len(self._groups), "dump"))
            evidence.shows_health = True
            self._note_ages(chosen, evidence)
            evidence.gaps += ["the source lines, since the dumps have no frames"] * (
                not any(self._stacks)
            )
        elif chosen:
            evidence.skipped.append(
                f"{chosen[0]} is an empty dump: Flight Recorder was off, or it is that of another "
                "backend, or no call was made"
            )

    def _last_call(self, path: str) -> float:
        return max((it.calls[-1].time_ns for it in self._groups[path] if it.calls), default=0) / 1e9

    def _of_earlier_runs(self, ranks: dict[str, int], oldest: float) -> list[str]:
        latest = max(self._groups, key=self._last_call, default="")
        # Another folder with an older dump of the same rank holds another run.
        old_folders = {
            os.path.dirname(path)
            for path in self._groups
            if ranks[path] == ranks[latest]
            and self._last_call(path) + CLOCKS_MAY_DIFFER < self._last_call(latest)
        } - {os.path.dirname(latest)}
        return [
            path
            for path in self._groups
            if self._modified[path] < oldest
            or os.path.dirname(path) in old_folders
            or self._was_over_before(path, latest)
        ]

    def _was_over_before(self, path: str, latest: str) -> bool:
        """Returns whether the dump at `path` is of an earlier run: its calls have far higher
        numbers than the first calls in the dump `latest`, and yet were made before them."""
        theirs = {it.name: it.calls[0] for it in self._groups[latest] if it.calls}
        return any(
            not call.is_unfinished
            and not (call.signature.is_transfer or first.signature.is_transfer)
            and call.seq > first.seq + _MOST_CALLS_AHEAD
            and self._last_call(path) + CLOCKS_MAY_DIFFER < first.time_ns / 1e9
            for group in self._groups[path]
            if (first := theirs.get(group.name))
            for call in group.calls[-_MOST_CALLS_AHEAD:]
        )

    def _one_for_each_backend(self, ranks: dict[str, int]) -> list[str]:
        """Keeps the later or fuller dump where a job has written a rank's dump more than once."""

        def merit(path: str) -> tuple[float, bool]:
            calls = (call for group in self._groups[path] for call in group.calls)
            return self._last_call(path), any(it.stack for it in calls)

        chosen: dict[tuple[int, frozenset[bool | None]], str] = {}
        for path, groups in self._groups.items():
            key = ranks[path], frozenset({it.is_on_device for it in groups} - {None})
            other = chosen.setdefault(key, path)
            is_elsewhere = os.path.dirname(path) != os.path.dirname(other)
            if is_elsewhere and merit(path)[0] != merit(other)[0]:
                raise CommandError(
                    f"{other} and {path} are different dumps of rank {key[0]}. Give those of one "
                    "run, each named for its global rank."
                )
            chosen[key] = max(other, path, key=merit)
        return [chosen[key] for key in sorted(chosen, key=lambda key: not key[1])]

    def _note_ages(self, paths: list[str], evidence: Evidence) -> None:
        """Notes how long the unfinished calls had run when dumped, going by each file's mtime."""
        ages = [
            (abs(self._modified[path] - call.time_ns / 1e9), call.timeout_ms / 1000 or math.inf)
            for path in paths
            for group in self._groups[path]
            for call in group.calls
            if call.is_unfinished
        ]
        evidence.oldest_call_age = max((age for age, _ in ages), default=0)
        evidence.has_only_new_calls = bool(ages) and all(
            age < min(CALL_MAY_BE_HEALTHY, timeout / 2) for age, timeout in ages
        )

    def _shared(self, call: Call) -> Call:
        if (stack := self._stacks.get(call.stack)) is None:
            stack = tuple(_with_text(frame, call.time_ns) for frame in call.stack)
            self._stacks[call.stack] = stack
        signature = self._signatures.setdefault(call.signature, call.signature)
        return call._replace(signature=signature, stack=stack, thread="")


def _with_text(frame: Frame, time_ns: int) -> Frame:
    """Adds the source line, if this machine has the file and it has not changed since the call."""
    is_here = frame.file.endswith(".py") and os.path.isfile(frame.file)
    if is_here and os.stat(frame.file).st_mtime_ns < time_ns:
        return frame._replace(text=linecache.getline(frame.file, frame.line).strip())
    return frame
