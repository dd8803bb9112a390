"""Decides when one of torch's Flight Recorders is worth reading, and reads it.

Its status costs microseconds. Its calls cost milliseconds, with the GIL, so they are read only when
one of them stays unfinished, when the ranks compare notes, and when this rank leaves a group.
"""

from __future__ import annotations

import json
import time

from .. import _flight_recorder
from .._torch_private import FlightRecorder
from .lane import WatchedLane

_STILL_FOR = 0.3  # seconds
_STILL_ON_DEVICE_FOR = 1.5  # nccl2 notes the end of a call up to a second late
_SHARE_OF_A_CORE = 0.002  # for reads that nobody has asked for
_BURST = 0.2  # seconds of them
_RECENT_CALLS = 64
_MOST_STACKS = 64

_Status = dict[str, dict[str, str]]


class RecorderReader:
    def __init__(self, recorder: FlightRecorder) -> None:
        self._recorder = recorder
        self._still_for = _STILL_ON_DEVICE_FOR if recorder.is_on_device else _STILL_FOR
        self.lanes: list[WatchedLane] = []
        self._seen: _Status | None = None
        self._seen_since = 0.0
        self._read: _Status | None = None
        self._newest_ns = 0
        self._paid_until = 0.0

    def group_ids(self) -> set[int]:
        return set(map(int, self._status()))

    def poll(self, *, is_asked: bool, is_final: bool = False) -> None:
        status, now = self._status(), time.monotonic()
        if status != self._seen:
            self._seen, self._seen_since = status, now
        is_still = now - self._seen_since >= self._still_for
        has_unfinished = any(
            each["last_enqueued_collective"] != each["last_completed_collective"]
            for each in status.values()
        )
        is_affordable = self._paid_until - now < _BURST / _SHARE_OF_A_CORE
        is_due = is_asked or (is_still and has_unfinished and is_affordable)
        if is_final or (status != self._read and is_due):
            began = time.thread_time()
            self._read_calls(has_unfinished, is_final)
            self._read = status
            cost = (time.thread_time() - began) / _SHARE_OF_A_CORE
            self._paid_until = max(self._paid_until, now) + (0 if is_asked else cost)
        for lane in self.lanes:
            if status == self._read:
                lane.confirm(self._newest_ns, is_still=is_still)
            elif not has_unfinished:
                lane.native.clear_stuck()

    def _status(self) -> _Status:
        return json.loads(self._recorder.status())["pg_status"] or {}

    def _read_calls(self, has_unfinished: bool, is_final: bool) -> None:
        with_stacks = has_unfinished and any(lane.is_on_device for lane in self.lanes)
        dump = _flight_recorder.load_pickle(self._recorder.calls(with_stacks))
        groups = _flight_recorder.read_groups(dump, recent=_RECENT_CALLS, most_stacks=_MOST_STACKS)
        self._newest_ns = max((it.calls[-1].time_ns for it in groups if it.calls), default=0)
        for lane in self.lanes:
            lane.take(groups, is_final=is_final)
