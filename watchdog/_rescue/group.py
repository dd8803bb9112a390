"""Lets the ranks of a rescue exchange objects through the job's store.

A distributed checkpoint needs collectives only for plans and results. The store carries those with
no new connection between ranks, and shows which rank has not come.
"""

import collections
import contextlib
import functools
import hashlib
import json
import pickle
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from .. import _native as native
from .._base import durations
from .._report import Report
from .._torch import private
from . import steps

_PIECE = 4 << 20  # TCPStore refuses a value of more than 8 MiB.
# Each line under this store key has a save's name, a rank, and why that rank gives the save up. An
# empty name stands for all saves, and an empty reason means commit. The first line counts.
_OUTCOMES = "outcomes"
_ABSENCES = {"lost": "dead or unreachable", "finished": "ended", "unknown": "never heard from"}


class NotSaved(RuntimeError):
    """A checkpoint would not be whole and of one step. The text says why."""


def describe(ranks: Iterable[int]) -> str:
    return native.describe_ranks(sorted(ranks), 6)


class Rescue:
    """Holds what the saves of one run of on_hang share."""

    def __init__(self, report: Report, began: float, limit: float) -> None:
        self.report, self.limit = report, limit
        # Saves give up just before on_hang_timeout, to log why before the HangError ends the job.
        self.deadline = began + limit - min(durations.RESCUE_MARGIN, limit / 4)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.has_counted_steps = steps.has_counted_last_update()
        self.position = steps.Position(None)
        with contextlib.suppress(RuntimeError):  # The callback must run even if the GPU has failed.
            self.position = steps.position()
        self._saves: collections.Counter[tuple[int, ...]] = collections.Counter()

    def group(self, members: list[int], leader: int) -> "Group":
        """Returns the group for the next save by these global ranks."""
        for state, words in _ABSENCES.items():
            if len(members) > 1 and (absent := self.ranks_in(state) & set(members)):
                raise NotSaved(f"it needs {describe(absent)} ({words})")
        self._saves[key := tuple(members)] += 1
        store = self._store if len(members) > 1 else dist.HashStore()
        return Group(self, store, f"{hash(key)}/{self._saves[key]}", members, leader)

    def ranks_in(self, state: str) -> set[int]:
        ranks = self.report.to_dict()["ranks"] if self.report.world == "default" else ()
        return {each["rank"] for each in ranks if each["state"] == state}

    def leave(self) -> None:
        """Tells the other ranks not to wait for this one in a save."""

        def tell() -> None:
            reason = f"on rank {self.rank}, on_hang has ended without this call of dcp.save"
            with contextlib.suppress(Exception):
                _post_outcome(self._store, "", self.rank, reason)

        may_be_awaited = private.DCP_SAVER in sys.modules and dist.is_initialized()
        # An absent rank may have taken the store with it. A frozen store never answers, so we call
        # it on a thread that we can abandon.
        if may_be_awaited and not any(map(self.ranks_in, _ABSENCES)):
            with contextlib.suppress(RuntimeError):
                thread = threading.Thread(target=tell, name="watchdog-rescue", daemon=True)
                thread.start()
                thread.join(durations.JOIN)

    @functools.cached_property
    def _store(self) -> dist.Store:
        """Connects afresh, because the job's connection may be blocked in a wait."""
        identity = repr((self.report.to_dict()["time"], self.report.path, self.report.message))
        prefix = f"collective_watchdog/rescue/{hashlib.sha256(identity.encode()).hexdigest()}"
        return dist.PrefixStore(prefix, private.DEFAULT_STORE.get()().clone())


class Group:
    """Takes the ranks of one save through its stages, which the leader decides."""

    def __init__(
        self, rescue: Rescue, store: dist.Store, name: str, members: list[int], leader: int
    ) -> None:
        self._rescue, self._store, self._name = rescue, store, name
        self._rank, self._leader, self.members = rescue.rank, leader, members
        self.is_leader = self._rank == leader
        self._stage = 0
        self._deadline = rescue.deadline

    def gather(self, value: object, deed: str) -> dict[int, Any]:
        """Begins a stage. Returns each rank's value to the leader, and nothing to the others.

        `deed` says what a rank has not done if its value is missing, such as "written its part".
        """
        self._stage, self._deed = self._stage + 1, deed
        # The HangError is held back while writes progress, so a rank may get here past the
        # deadline. It then gives the others a little more time.
        if time.monotonic() > self._deadline:
            self._deadline = time.monotonic() + durations.RESCUE_GRACE
        self._send(f"from {self._rank}", value)
        _append(self._store, self._key("arrived"), str(self._rank))
        if self._stage == 1:
            self._await_crashed()
        if not self.is_leader:
            return {}
        self._wait(lambda: not self._missing())
        return {rank: self._receive(f"from {rank}") for rank in self.members}

    def scatter(self, values: list[Any]) -> Any:
        """Ends a stage, by giving each member its one of the leader's values."""
        if self.is_leader:
            for rank, value in zip(self.members, values, strict=True):
                self._send(f"to {rank}", value)
        return self._answer(f"to {self._rank}")

    def broadcast(self, value: object = None) -> Any:
        """Ends a stage, by giving each member the leader's value."""
        if self.is_leader:
            self._send("to all", value)
        return self._answer("to all")

    def commit(self) -> None:
        """Commits the save. Raises if a rank has already given up, and so removed its files."""
        _post_outcome(self._store, self._name, self._rank, "")
        if reason := self._outcome()[1]:
            raise NotSaved(reason)

    def give_up(self, reason: str) -> bool:
        """Tells the others that this rank gives up. Returns whether the save can never commit."""
        with contextlib.suppress(RuntimeError):
            if not self._outcome()[1]:
                _post_outcome(self._store, self._name, self._rank, reason)
            return not self._outcome()[0]
        return False

    def _await_crashed(self) -> None:
        """Waits a while for the members that have crashed, and raises if one does not join. Such a
        rank can join only if it still has its process, GPU and groups."""
        crashed = self._rescue.ranks_in("crashed") & set(self.members)
        until = time.monotonic() + durations.CRASHED_RANK
        self._wait(lambda: not crashed or not crashed & self._missing() or time.monotonic() > until)
        if absent := crashed and crashed & self._missing():
            raise NotSaved(f"it needs {describe(absent)} (crashed and gone)")

    def _wait(self, is_over: Callable[[], bool]) -> None:
        for _ in durations.back_off(durations.store_pause(len(self.members))):
            # We read the outcome before `is_over`, as a rank that has its last answer may leave.
            is_committed, reason = self._outcome()
            if is_over():
                return
            if reason:
                raise NotSaved(reason)
            if time.monotonic() > self._deadline and not is_committed:
                _post_outcome(self._store, self._name, self._rank, self._lateness())

    def _lateness(self) -> str:
        missing = self._missing()
        who = describe(missing or [self._leader])
        return (
            f"no time is left: {who} had not {self._deed if missing else 'answered'} within "
            f"on_hang_timeout ({self._rescue.limit:g} s)"
        )

    def _outcome(self) -> tuple[bool, str]:
        """Returns whether the leader has decided to commit, and why the save has failed, if so."""
        is_committed = False
        for name, rank, reason in map(json.loads, self._read(_OUTCOMES).splitlines()):
            concerns_us = name == self._name or (not name and rank in self.members)
            if concerns_us and not reason:
                is_committed = True
            elif concerns_us and (not is_committed or rank == self._leader):
                return is_committed, reason
        return is_committed, ""

    def _missing(self) -> set[int]:
        return set(self.members) - set(map(int, self._read(self._key("arrived")).split()))

    def _read(self, key: str) -> bytes:
        return self._store.get(key) if self._store.check([key]) else b""

    def _key(self, name: str) -> str:
        return f"{self._name}/{self._stage}/{name}"

    def _answer(self, name: str) -> Any:
        self._wait(lambda: self._store.check([self._key(name)]))
        return self._receive(name)

    def _send(self, name: str, value: object) -> None:
        packed = zlib.compress(pickle.dumps(value), 1)
        starts = range(0, len(packed), _PIECE)
        for number, start in enumerate(starts):
            piece: Any = packed[start : start + _PIECE]  # Torch's stub allows only a str.
            self._store.set(self._key(f"{name}/{number}"), piece)
        self._store.set(self._key(name), str(len(starts)))

    def _receive(self, name: str) -> Any:
        numbers = range(int(self._store.get(self._key(name))))
        pieces = (self._store.get(self._key(f"{name}/{number}")) for number in numbers)
        return pickle.loads(zlib.decompress(b"".join(pieces)))


def _post_outcome(store: dist.Store, name: str, rank: int, reason: str) -> None:
    _append(store, _OUTCOMES, json.dumps([name, rank, reason]))


def _append(store: dist.Store, key: str, line: str) -> None:
    store.append(key, f"{line}\n")  # type: ignore[attr-defined]
