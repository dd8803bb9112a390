"""Keeps the groups that the basic adapter watches, and runs the thread that polls them."""

import os
import threading
import time
import weakref
from collections.abc import Sequence

from torch.distributed import ProcessGroup

from ... import _native as native
from ..._base import durations
from ..._inspect.exceptions import describe
from ..._session import error_once, logger, report_missing
from ..._session.adapter import Adapter
from ..._session.errors import HangError
from ..._session.settings import Settings
from ..._torch import private
from ..._torch.flight_recorder import group_label
from .lane import WatchedLane
from .recorder import POLLER_NAME, RecorderReader
from .recording import ensure_recording

_SHARE_OF_A_CORE = 0.001  # Polls may use this much of a CPU core while no call is stuck.


class BasicAdapter(Adapter):
    """Polls Flight Recorder for the calls of each watched group. The methods do nothing in a forked
    child, whose groups are its parent's."""

    def __init__(self, *, only_warns: bool = False) -> None:
        report_missing(private.missing_for_basic())
        self._only_warns = only_warns
        self._pid = os.getpid()
        self._is_recording = ensure_recording()
        self._lock = threading.RLock()  # This guards the fields below, and the groups' records.
        self._readers: dict[str, RecorderReader] = {}
        self._lanes: weakref.WeakKeyDictionary[ProcessGroup, list[WatchedLane]]
        self._lanes = weakref.WeakKeyDictionary()
        self._explained = ""  # This is the text of the error for which a verdict was printed.
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        if not self._is_recording and private.RECORDING:
            logger.warning(
                "watchdog: Flight Recorder is off, so the basic adapter sees no call. Set "
                "TORCH_FR_BUFFER_SIZE=2000, or call enable() before init_process_group"
            )

    def configure(self, settings: Settings) -> None:
        native.catch_gloo_crashes(settings.raises)
        if settings.on_hang is not None:
            error_once(
                "watchdog: on_hang MAY NOT RUN in this job: under the basic adapter, torch's own "
                "timeout ends a stall first unless you give a shorter `timeout`, and tensors may "
                'hold wrong values though the report is not tainted. Pass adapter="native" to make '
                "this an error."
            )

    def watch(
        self, group: ProcessGroup, rank: int, members: Sequence[int], *, is_new: bool
    ) -> None:
        if self._is_recording:
            self.watch_backends(group, private.backends_of(group), rank, members, is_new=is_new)

    def watch_backends(
        self,
        group: ProcessGroup,
        backends: list[object],
        rank: int,
        members: Sequence[int],
        *,
        is_new: bool,
    ) -> bool:
        """Watches the group's calls on these backends. Returns whether any of them is recorded."""
        if not (self._is_recording and rank in members and native.is_running()):
            return False
        name, lanes = group.group_name, []
        label = group_label(name, group.group_desc)
        with self._lock:
            # One backend may serve several device types.
            for backend in {type(each): each for each in backends}.values():
                if (recorder := private.flight_recorder_of(group, backend)) is None:
                    continue
                only_warns = self._only_warns or not private.is_tested(backend)
                on_device = recorder.is_on_device
                if polled := native.open_lane(name, label, members, rank, on_device, only_warns):
                    reader = self._readers.setdefault(recorder.name, RecorderReader(recorder))
                    old_ids = reader.group_ids() if is_new else None
                    lanes.append(WatchedLane(polled, name, on_device, old_ids))
                    reader.lanes.append(lanes[-1])
            self._lanes[group] = lanes
        if lanes and self._thread is None:
            run = self._run_as_fallback if self._only_warns else self._run
            self._thread = threading.Thread(target=run, name=POLLER_NAME, daemon=True)
            self._thread.start()
        return bool(lanes)

    def close(self, group: ProcessGroup, whole_world: bool) -> list[int]:
        if not native.is_running():
            return []
        self.catch_up()
        with self._lock:
            own = self._lanes.pop(group, [])
            for reader in self._readers.values():
                reader.lanes = [it for it in reader.lanes if it not in own and not whole_world]
        return native.close_lanes([each.native for each in own], whole_world)

    def forget_world(self) -> None:
        if not native.is_running():
            return
        self.catch_up()
        with self._lock:
            self._lanes.clear()
            for reader in self._readers.values():
                reader.lanes = []

    def catch_up(self) -> None:
        if native.is_running():
            self._poll(is_asked=True)

    def fence(self) -> None:
        error_once(
            "watchdog: fence() DOES NOT PROTECT this job: the basic adapter cannot see whether "
            "calls matched, so a step or a checkpoint after it may hold garbage. Pass "
            'adapter="native" to make this an error.'
        )

    def explain(self, error: BaseException) -> bool:
        if not native.is_running():
            return False
        described = describe(error, has_crashed=True)
        text, frames = described["text"], described["stack"]
        is_gloos = "gloo/transport" in text and not isinstance(error, HangError)
        if not is_gloos or (frames and frames[0][1] in ("send", "recv")):
            return False
        if self._explained == text:  # Several exit hooks ask about the same error.
            return True
        self.catch_up()
        with self._lock:
            lanes = [lane for reader in self._readers.values() for lane in reader.lanes]
            made = [
                (it.last_call.time_ns, it) for it in lanes if it.last_call and not it.is_on_device
            ]
            _, lane = max(made, key=lambda pair: pair[0], default=(0, None))
            if lane is None or (call := lane.unfinished or lane.last_call) is None:
                return False
            if lane.native.explain_failure((call.seq, call.signature), frames, text):
                self._explained = text
        return self._explained == text

    def stop(self) -> None:
        """Joins the polling thread, as Python's exit would kill it inside C++, which aborts."""
        if self._pid != os.getpid():
            return
        self._stopping.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(durations.POLLER_EXIT)

    def _poll(self, *, is_asked: bool) -> None:
        with self._lock:
            for reader in self._readers.values():
                if reader.lanes:
                    reader.poll(is_asked=is_asked)

    def _has_stuck_call(self) -> bool:
        with self._lock:
            return any(it.unfinished for reader in self._readers.values() for it in reader.lanes)

    def _run_as_fallback(self) -> None:
        """Polls like `_run`. _inspect/threads.py looks for this function in a thread's stack, to
        know that the thread makes no collective."""
        self._run()

    def _run(self) -> None:
        try:
            pause = durations.POLL_EVERY
            while not self._stopping.wait(pause) and native.is_running():
                began, is_asked = time.thread_time(), native.take_read_request()
                self._poll(is_asked=is_asked)
                # A poll costs more with each group that was ever used, so slow polls are spaced
                # out.
                affordable = (time.thread_time() - began) / _SHARE_OF_A_CORE
                is_urgent = is_asked or self._has_stuck_call()
                pause = max(durations.POLL_EVERY, 0 if is_urgent else affordable)
                pause = min(pause, durations.SLOWEST_POLL)
        except Exception as error:
            native.report_fault(POLLER_NAME, repr(error))
