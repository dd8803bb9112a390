"""Copies Flight Recorder's calls of one process group into the C++ core's record of it."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from ..._inspect.exceptions import Frames
from ..._torch.flight_recorder import Call, Group
from .blocked import Blocked, blocked_thread, main_threads_frames

if TYPE_CHECKING:
    from ..._native import PolledLane


class WatchedLane:
    def __init__(
        self, native: PolledLane, name: str, is_on_device: bool, old_ids: set[int] | None
    ) -> None:
        """`old_ids` are Flight Recorder's ids of earlier groups, which may have had the same
        name."""
        self.native = native
        self._name = name
        self.is_on_device = is_on_device
        self._old_ids = old_ids or set()
        # After a late enable(), `old_ids` is None, so only a call from now on identifies the group.
        self._since_ns = time.time_ns() if old_ids is None else 0
        self._collectives: list[Call] = []
        self._blocked: Blocked | None = None
        self.unfinished: Call | None = None  # This is the oldest unfinished collective.

    @property
    def last_call(self) -> Call | None:
        return self._collectives[-1] if self._collectives else None

    def take(self, groups: list[Group]) -> None:
        group = next(filter(self._is_own, groups), None)
        calls = group.calls if group is not None else []
        # Sends and receives are left out: Flight Recorder does not say if a thread waits for one.
        self._collectives = [it for it in calls if it.signature.op and not it.signature.is_transfer]
        unfinished = next((each for each in self._collectives if each.is_unfinished), None)
        if unfinished is None or self.unfinished is None or unfinished.seq != self.unfinished.seq:
            self.native.clear_stuck()
        self.unfinished = unfinished
        # GPU calls are not compared, as ranks that coalesce differently number them differently.
        if not self.is_on_device:
            finished = (it for it in self._collectives if not unfinished or it.seq < unfinished.seq)
            self.native.note_finished([(each.seq, each.signature) for each in finished])
        if group is not None and group.count is not None:
            self.native.set_count(group.count)

    def forget_unfinished(self) -> None:
        self.unfinished = None
        self.native.clear_stuck()

    def confirm(self, newest_ns: int, *, is_still: bool) -> None:
        """Tells the core that the calls last read are still current, and whether one is stuck.
        `newest_ns` is the time of this rank's latest call, and `is_still` says that Flight Recorder
        has not changed for a while."""
        call = self.unfinished
        if call is not None and self.is_on_device:
            if is_still:
                frames = _frames_of(call) or main_threads_frames()
                self.native.set_stuck((call.seq, call.signature), frames)
        elif call is not None:
            # A failed call stays unfinished for ever, so only a rank's latest call can be stuck.
            is_latest = self._collectives[-1].time_ns >= newest_ns
            before = self._blocked
            self._blocked = blocked_thread(call.thread) if is_latest else None
            if self._blocked is not None and self._blocked == before:
                self.native.set_stuck((call.seq, call.signature), self._blocked.frames)
            else:
                self.native.clear_stuck()
        self.native.confirm()

    def _is_own(self, group: Group) -> bool:
        is_named = (group.name, group.is_on_device) == (self._name, self.is_on_device)
        is_recent = not self._since_ns or any(it.time_ns >= self._since_ns for it in group.calls)
        return is_named and is_recent and group.local_id not in self._old_ids


def _frames_of(call: Call) -> Frames:
    return [(os.fsencode(each.file), each.function, each.line) for each in call.stack]
