"""Notes exceptions that do not end the rank, for messages. A failure to note one is ignored."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from .. import _native as native
from .._inspect.exceptions import Frames, frames_of, text_and_inner_frames
from .monitoring import watch_handlers
from .patches import Patches
from .printing import saying_once

_NOTE = "_collective_watchdog_note"
_IN_FUTURE = native.Fate.IN_FUTURE
# This holds the Futures' unread exceptions by id, which is cheaper than a WeakSet.
_unread: dict[int, weakref.ref[_Unread]] = {}


def install(patches: Patches) -> None:
    patches.wrap(threading, "excepthook", _thread_died)
    patches.wrap(Future, "set_exception", _set_exception)
    patches.wrap(Future, "exception", _get_exception)
    patches.wrap(torch.OutOfMemoryError, "__init__", _ran_out_of_memory)
    watch_handlers(patches, native.on_exception_handled)


def withdraw_read_futures() -> None:
    for reference in _unread.copy().values():
        if (note := reference()) is not None:
            note.withdraw_if_read()


def _note(
    error: BaseException, fate: native.Fate, thread: str = "", raised_at: Frames | None = None
) -> int:
    text, inner = text_and_inner_frames(error)
    return native.note_exception(error, fate, text, raised_at or inner, thread)


def _thread_died(original: Callable[..., Any], death: threading.ExceptHookArgs, /) -> None:
    with contextlib.suppress(Exception):
        if isinstance(death.exc_value, Exception):
            name = str(getattr(death.thread, "name", ""))
            _note(death.exc_value, native.Fate.KILLED_THREAD, name)
    with saying_once():
        original(death)


class _Unread:
    """Tracks a Future's exception until the job reads it. The Future owns this object."""

    _key = 0  # This is the core's key for the exception, or 0 if the core does not hold it.

    def __init__(self, error: BaseException) -> None:
        self._error, self._trace_id = error, id(error.__traceback__)
        self._key = _note(error, _IN_FUTURE)
        if self._key:
            _unread[id(self)] = weakref.ref(self)

    def withdraw(self) -> None:
        if _unread.pop(id(self), None) is not None:
            key, self._key = self._key, 0
            native.withdraw_exception(key)

    def withdraw_if_read(self) -> None:
        # A new traceback shows that result() has raised the error. Wrapping result() would add
        # frames.
        if id(self._error.__traceback__) != self._trace_id:
            self.withdraw()

    def __del__(self) -> None:
        if self._key:
            with contextlib.suppress(Exception):  # This fails harmlessly while Python shuts down.
                self.withdraw_if_read()
                _unread.pop(id(self), None)


def _set_exception(original: Callable[..., Any], future: Future[Any], exception: object) -> None:
    with contextlib.suppress(Exception):
        if isinstance(exception, Exception) and not future.done():
            vars(future)[_NOTE] = _Unread(exception)
    original(future, exception)


def _get_exception(
    original: Callable[..., Any], future: Future[Any], timeout: float | None = None
) -> Any:
    if (error := original(future, timeout)) is not None and (note := getattr(future, _NOTE, None)):
        note.withdraw()
    return error


def _ran_out_of_memory(
    original: Callable[..., Any], error: Exception, *arguments: Any, **keywords: Any
) -> None:
    original(error, *arguments, **keywords)
    # This fails, harmlessly, if native code makes the error on a thread without Python frames.
    with contextlib.suppress(Exception):
        raised_at = frames_of(traceback.walk_stack(sys._getframe(2)))
        _note(error, native.Fate.OUT_OF_MEMORY, raised_at=raised_at)
