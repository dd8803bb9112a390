"""Finds the thread that waits for a call on Gloo, since Flight Recorder does not tell."""

import os
import threading
import traceback
from types import FrameType
from typing import NamedTuple

from ... import _native as native
from ..._base.frames import innermost_frames
from ..._inspect.exceptions import Frames, frames_of
from ..._torch import private

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Blocked(NamedTuple):
    ident: int
    frames: Frames


def blocked_thread(caller: str) -> Blocked | None:
    """Returns the thread that waits for a call, if any. `caller` is the ident of the thread that
    made the call, if Flight Recorder has it."""
    threads = [each for each in threading.enumerate() if each is not threading.current_thread()]
    threads.sort(key=lambda each: (str(each.ident) != caller, each is not threading.main_thread()))
    for thread in threads:
        ident, frames = thread.ident or 0, _frames_if_waiting(thread.ident or 0)
        # A thread that waits for the GIL also sleeps on a lock. We release the GIL during the
        # check, so such a thread moves on, and its frames change.
        if frames and _sleeps_on_lock(thread) and frames == _frames_if_waiting(ident):
            return Blocked(ident, frames)
    return None


def main_threads_frames() -> Frames:
    frame = innermost_frames().get(threading.main_thread().ident or 0)
    return frames_of(traceback.walk_stack(frame)) if frame else []


def _sleeps_on_lock(thread: threading.Thread) -> bool:
    # In a forked child, the main thread still has the `native_id` of the parent's.
    is_main = thread is threading.main_thread()
    return native.sleeps_on_lock(os.getpid() if is_main else thread.native_id or 0)


def _frames_if_waiting(ident: int) -> Frames:
    frame = innermost_frames().get(ident)
    return frames_of(traceback.walk_stack(frame)) if frame and _may_await_a_call(frame) else []


def _may_await_a_call(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if any(part in file for part in private.FILES_THAT_WAIT):
        return True
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    # A function that uses the name `wait` may be in `work.wait()`.
    return not is_standard and "wait" in frame.f_code.co_names
