"""Gathers what only Python knows about this rank. It goes into messages, and decides nothing."""

import contextlib
import functools
import inspect
import linecache
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from .. import _native as native
from .._adapters import horovod
from .._base.frames import innermost_frames
from .._hooks import exceptions, models
from .._inspect import polling
from .._inspect.exceptions import describe
from .._inspect.modules import module_states
from .._inspect.variables import FrameReader, Place, is_users
from .._session.errors import HangError

_Structs = Iterator[dict[str, object]]


def rank_context(with_activity: bool) -> dict[str, object]:
    """Returns fields of RankContext in csrc/core/model/rank_context.h."""
    reader = FrameReader()
    readers: dict[str, Callable[[], object]] = {
        "exceptions": lambda: list(_handled_exceptions()),
        "handlers": lambda: list(_signal_handlers()),
        "buckets": lambda: [{"count": n, "name": name} for n, name in models.gradient_buckets()],
        "without_gradient": models.without_gradient,
        "frames": lambda: [state for stack in _stacks() for state in reader.read(stack)],
        "modules": lambda: module_states(reader.modules),
    }
    if with_activity:
        readers["awaited_lock"] = lambda: os.fsencode(polling.awaited_lock(_main_frame()))
    found = {}
    for name, read in readers.items():
        # The job's threads may be changing what a reader looks at. That field is then left out.
        with contextlib.suppress(Exception):
            found[name] = read()
    return found


def cached_line(file: bytes, line: int) -> str:
    """Returns a line of source from linecache, where notebooks keep their cells."""
    match linecache.cache.get(os.fsdecode(file)):
        case (_, _, list(lines), _) if 0 < line <= len(lines):
            return str(lines[line - 1])
    return ""


def _handled_exceptions() -> _Structs:
    exceptions.withdraw_read_futures()
    names = {each.ident: each.name for each in threading.enumerate()}
    names[threading.main_thread().ident] = ""
    for ident, handled in sys._current_exceptions().items():  # type: ignore[attr-defined,unused-ignore]
        # Before Python 3.12, each entry is a tuple like that of sys.exc_info().
        error = handled[1] if isinstance(handled, tuple) else handled
        if error is not None and _may_explain_a_hang(error):
            yield {**describe(error), "fate": native.Fate.HANDLING, "thread": names.get(ident, "")}


def _may_explain_a_hang(error: BaseException) -> bool:
    # An error that one of our own hooks is handling is a result of the hang, not its cause.
    handler = error.__traceback__.tb_frame.f_globals if error.__traceback__ else {}
    is_in_hook = handler.get("__package__") in (exceptions.__package__, horovod.__package__)
    return not is_in_hook and not isinstance(error, HangError | GeneratorExit | StopIteration)


def _signal_handlers() -> _Structs:
    for number in signal.Signals:
        handler = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        if not inspect.isroutine(handler):
            handler = inspect.getattr_static(handler, "__call__", None)
        if (code := getattr(handler, "__code__", None)) is not None:
            file = os.fsencode(code.co_filename)
            yield {"signal": number.name, "file": file, "function": code.co_name}


def _stacks() -> list[list[Place]]:
    """Returns the main thread's stack, and then those of other threads in the user's code."""
    stacks = {key: list(traceback.walk_stack(it)) for key, it in innermost_frames().items()}
    main = stacks.pop(threading.main_thread().ident or 0, [])
    return [main, *(each for each in stacks.values() if any(is_users(it) for it, _ in each))]


def _main_frame() -> FrameType:
    return innermost_frames()[threading.main_thread().ident or 0]
