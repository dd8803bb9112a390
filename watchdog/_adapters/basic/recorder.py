"""Decides when one of torch's Flight Recorders is worth reading, and reads it.

Reading its status takes microseconds. Reading its calls takes milliseconds, with the GIL, so that
happens only when a call stays unfinished, when the core asks, and when this rank leaves a group.
"""

import ctypes
import json
import threading
import time

import torch

from ..._base import durations
from ..._torch import flight_recorder, private
from .lane import WatchedLane

POLLER_NAME = "watchdog-basic"
_SHARE_OF_A_CORE = 0.0015  # Reads that no rank has asked for may use this much of a CPU core.
_RECENT_CALLS = 64
_MOST_STACKS = 64
_RELAXED_CAPTURE = 2


class RecorderReader:
    def __init__(self, recorder: private.FlightRecorder) -> None:
        self._recorder = recorder
        self._still_for = (
            durations.STILL_ON_DEVICE_FOR if recorder.is_on_device else durations.STILL_FOR
        )
        self.lanes: list[WatchedLane] = []
        self._status = b""
        self._status_since = 0.0
        self._has_unfinished: bool | None = None  # This is None until `_status` has been parsed.
        self._status_at_read = b""
        self._newest_ns = 0
        self._paid_until = 0.0

    def group_ids(self) -> set[int]:
        return set(map(int, _by_group(self._recorder.status())))

    def poll(self, *, is_asked: bool) -> None:
        status, now = self._recorder.status(), time.monotonic()
        if status != self._status:
            self._status, self._status_since, self._has_unfinished = status, now, None
        is_still = now - self._status_since >= self._still_for
        is_affordable = self._paid_until - now < durations.READ_BURST / _SHARE_OF_A_CORE
        is_news = status != self._status_at_read
        is_due = is_news and (is_asked or (is_still and is_affordable and self._is_unfinished()))
        if is_due:
            began = time.thread_time()
            groups = self._read_calls()
            cost = (time.thread_time() - began) / _SHARE_OF_A_CORE
            self._paid_until = max(self._paid_until, now) + (0 if is_asked else cost)
        for lane in self.lanes:
            if is_due:
                lane.take(groups)
            if is_due or not is_news:
                lane.confirm(self._newest_ns, is_still=is_still)
            elif lane.unfinished is not None and not self._is_unfinished():
                lane.forget_unfinished()

    def _is_unfinished(self) -> bool:
        if self._has_unfinished is None:
            self._has_unfinished = any(
                each["last_enqueued_collective"] != each["last_completed_collective"]
                for each in _by_group(self._status).values()
            )
        return self._has_unfinished

    def _read_calls(self) -> list[flight_recorder.Group]:
        is_stuck_on_device = self._recorder.is_on_device and self._is_unfinished()
        if is_stuck_on_device and self._recorder.queries_events:
            _prepare_thread_for_events()
        content = self._recorder.calls(is_stuck_on_device and private.can_dump_stacks())
        groups = flight_recorder.read_groups(
            flight_recorder.load_pickle(content), recent=_RECENT_CALLS, most_stacks=_MOST_STACKS
        )
        self._newest_ns = max((it.calls[-1].time_ns for it in groups if it.calls), default=0)
        self._status_at_read = self._status
        return groups


def _by_group(status: bytes) -> dict[str, dict[str, str]]:
    return json.loads(status)["pg_status"] or {}


def _prepare_thread_for_events() -> None:
    """Keeps our CUDA event queries from breaking a graph capture, or making a context on GPU 0."""
    is_ours = threading.current_thread().name == POLLER_NAME
    if is_ours and (device := private.gpu_in_use()) is not None:
        torch.cuda.set_device(device)
        # Torch's wheels export this function of the GPU's runtime. A static build may hide it.
        name = ("hip" if torch.version.hip else "cuda") + "ThreadExchangeStreamCaptureMode"
        if exchange := getattr(ctypes.CDLL(None), name, None):
            exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
