"""Follows the main thread's wait to the threads and child processes that it depends on.

A wait is recognised by the standard library's code objects. None of the job's code is run.
"""

import contextlib
import inspect
import itertools
import linecache
import os
import queue
import re
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from .. import _native as native
from .._base.frames import innermost_frames
from . import loaders, polling
from .known_code import code_of

_MOST_LEADS = 32
_MOST_THREADS = 64
_MOST_FRAMES = 16
_WAITING_PACKAGES = {
    *("concurrent", "multiprocessing", "queue", "selectors", "subprocess", "threading")
}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
# A thread in one of these functions, or one call below, waits for a request from outside.
_SERVER_LOOPS = (
    "asyncio.base_events:BaseEventLoop._run_once",
    "asyncio.runners:Runner.run",
    "asyncio.runners:run",
    "socket:socket.accept",
    "socketserver:BaseServer.serve_forever",
)


class _Lead(NamedTuple):
    name: str
    thread: threading.Thread | None = None
    pid: int = 0
    # This is the kind of object, such as "queue", that the waiter shares with this thread or
    # process.
    shares: str = ""
    is_in_pool: bool = False


def inner_waits() -> dict[str, object]:
    """Returns the fields of Host::InnerWaits in csrc/core/host/host.h."""
    found: dict[str, object] = {}
    # The job's threads may change what we read. After an error, the other fields are left out.
    with contextlib.suppress(Exception):
        found["workers"] = loaders.workers_being_awaited()
    with contextlib.suppress(Exception):
        follower = _Follower()
        found["leads"] = list(itertools.islice(follower.leads(), _MOST_LEADS))
        found["awaits_request"] = follower.awaits_request or hasattr(sys, "ps1")
        found["awaits_work"] = follower.awaits_work
        found["awaits_build"] = follower.awaits_build()
        found["joins_call"] = follower.joins_call()
    return found


class _Follower:
    def __init__(self) -> None:
        frames = innermost_frames()
        threads = [each for each in threading.enumerate() if each.ident in frames]
        self._stacks = {each: _stack_of(frames[each.ident or 0]) for each in threads}
        self._waits = {code_of(path): wait for path, wait in _WAITS.items()}
        self._server_loops = set(map(code_of, _SERVER_LOOPS))
        self._seen = {threading.main_thread()}
        self.awaits_request = self.awaits_work = False

    def leads(
        self, thread: threading.Thread | None = None, depth: int = 0
    ) -> Iterator[dict[str, object]]:
        """Yields what the thread waits for, each followed by what that waits for in turn."""
        stack = self._stacks[thread or threading.main_thread()]
        self.awaits_request |= any(each.f_code in self._server_loops for each in stack[:2])
        self.awaits_work |= bool(polling.awaited_lock(stack[0]))
        awaited, find = self._wait_in(stack)
        for lead in find(self, awaited) if awaited is not None else ():
            if lead.thread in self._seen:
                continue
            tid = lead.thread.native_id if lead.thread else 0
            known = {"name": lead.name, "shares": lead.shares, "is_in_pool": lead.is_in_pool}
            yield known | {"depth": depth, "tid": tid or 0, "pid": lead.pid}
            if lead.thread in self._stacks:
                self._seen.add(lead.thread)
                yield from self.leads(lead.thread, depth + 1)

    def awaits_build(self) -> bool:
        return bool(polling.awaited_baton(self._stacks[threading.main_thread()][0]))

    def joins_call(self) -> bool:
        """Returns whether the main thread joins a thread that is not waiting in Python."""
        joined: Any = self._wait_in(self._stacks[threading.main_thread()])[0]
        stack = self._stacks.get(joined) if issubclass(type(joined), threading.Thread) else None
        if not stack or _is_waiting_library(stack[0]) or self._wait_in(stack)[0] is not None:
            return False
        line = linecache.getline(stack[0].f_code.co_filename, stack[0].f_lineno)
        return bool(line) and "sleep" not in line

    def _wait_in(self, stack: list[FrameType]) -> tuple[object, "_Find"]:
        """Returns the object that the thread waits on, or None, and the function to follow it."""
        in_library = list(itertools.takewhile(_is_waiting_library, stack))
        if not loaders.is_torchs_loader(stack[len(in_library) :][:1]):
            # The outermost function counts, since Future.result, say, waits on a Condition.
            for frame in reversed(in_library):
                if frame.f_code in self._waits:
                    variable, find = self._waits[frame.f_code]
                    return (native.variable_of(frame, variable) if variable else frame), find
        # A wait in native code has no frame, so we look at the objects that its line names.
        for value in () if in_library else _values_on_line(stack[0]):
            if type(value) in _LOCKS and repr(value).startswith("<locked"):
                return value, _Follower.lock_users
            if type(value) is queue.SimpleQueue:
                return value, _users_of("queue")
            if type(value) is subprocess.Popen:
                return value, _Follower.joined
        return None, _Follower.joined

    def _thread(self, thread: threading.Thread, **details: Any) -> _Lead:
        feeds = code_of("multiprocessing.queues:Queue._feed")
        if any(frame.f_code is feeds for frame in self._stacks.get(thread, ())):
            return _Lead("the feeder thread of a multiprocessing queue with unsent items", thread)
        kind = "pool thread" if details.get("is_in_pool") else "thread"
        return _Lead(f'{kind} "{thread.name}"', thread, **details)

    def _selves_in(self, path: str) -> Iterator[tuple[threading.Thread, Any]]:
        """Yields each thread that is inside this method, with the method's `self`."""
        code = code_of(path)
        for thread, stack in self._stacks.items():
            for frame in stack:
                if frame.f_code is code:
                    yield thread, native.variable_of(frame, "self")

    def joined(self, awaited: Any) -> Iterator[_Lead]:
        is_thread = issubclass(type(awaited), threading.Thread)
        yield self._thread(awaited) if is_thread else _Lead("child process", pid=awaited.pid)

    def non_daemon_threads(self, _: object) -> Iterator[_Lead]:
        for thread in self._stacks:
            if not thread.daemon:
                yield self._thread(thread)

    def pool_workers(self, workers: Iterable[Any]) -> Iterator[_Lead]:
        for worker in list(workers):
            if issubclass(type(worker), threading.Thread):
                yield self._thread(worker, is_in_pool=True)
            else:
                yield _Lead("pool worker", pid=worker.pid, is_in_pool=True)

    def runners(self, futures: Any) -> Iterator[_Lead]:
        """Yields the threads that run these futures, and the workers of their process pools."""
        wanted = set(map(id, futures)) if type(futures) in (list, set, tuple) else set()
        for thread, task in self._selves_in("concurrent.futures.thread:_WorkItem.run"):
            if id(getattr(task, "future", None)) in wanted:
                self.awaits_work = True
                yield self._thread(thread, is_in_pool=True)
        for _, manager in self._selves_in(_PROCESS_POOL_LOOP):
            if any(id(task.future) in wanted for task in list(manager.pending_work_items.values())):
                self.awaits_work = True
                yield from self.pool_workers(manager.processes.values())

    def workers_behind(self, result: Any) -> Iterator[_Lead]:
        self.awaits_work = True
        return self.pool_workers(result._pool._pool)

    def users(self, shared: object, kind: str) -> Iterator[_Lead]:
        """Yields the threads whose code refers to the object, but for those that wait on it too."""
        for thread, stack in itertools.islice(self._stacks.items(), _MOST_THREADS):
            frames = [frame for frame in stack if not _is_waiting_library(frame)][:_MOST_FRAMES]
            uses = any(value is shared for frame in frames for value in _values_in(frame))
            if uses and self._wait_in(stack)[0] is not shared:
                yield self._thread(thread, shares=kind)

    def lock_users(self, lock: object) -> Iterator[_Lead]:
        self.awaits_work = True
        return self.users(lock, "lock")

    def pipe_users(self, connection: Any, kind: str = "pipe") -> Iterator[_Lead]:
        """Yields the children that have this pipe open. They inherit its descriptor's number."""
        descriptor = connection.fileno()
        for child in _children():
            with contextlib.suppress(OSError):
                if os.path.samefile(f"/proc/{child.pid}/fd/{descriptor}", descriptor):
                    yield _Lead("child process", pid=child.pid, shares=kind)

    def queue_users(self, shared: Any) -> Iterator[_Lead]:
        yield from self.users(shared, "queue")
        yield from self.pipe_users(shared._reader, "queue")

    def sentinel_owners(self, awaited: Any) -> Iterator[_Lead]:
        """Yields the children that multiprocessing.connection.wait waits for, as in mp.spawn."""
        sentinels = {each for each in awaited if type(each) is int}
        for child in _children():
            if child.sentinel in sentinels:
                yield _Lead("child process", pid=child.pid)


_Find = Callable[[_Follower, Any], Iterable[_Lead]]


def _users_of(kind: str) -> _Find:
    return lambda follower, shared: follower.users(shared, kind)


def _each(path: str, names: str, variable: str, find: _Find) -> dict[str, tuple[str, _Find]]:
    return {f"{path}{name}": (variable, find) for name in names.split()}


_FUTURES = "concurrent.futures._base:"
_PROCESS_POOL_LOOP = "concurrent.futures.process:_ExecutorManagerThread.run"
_POOL = "multiprocessing.pool:"
# For each function that waits: the variable that holds what it waits on, and a function that finds
# the threads or processes behind that object.
_WAITS: dict[str, tuple[str, _Find]] = {
    "threading:Thread.join": ("self", _Follower.joined),
    "threading:_shutdown": ("", _Follower.non_daemon_threads),
    "multiprocessing.process:BaseProcess.join": ("self", _Follower.joined),
    "multiprocessing.connection:wait": ("object_list", _Follower.sentinel_owners),
    f"{_FUTURES}wait": ("fs", _Follower.runners),
    f"{_FUTURES}as_completed": ("pending", _Follower.runners),
    f"{_POOL}Pool.join": ("self", lambda it, pool: it.pool_workers(pool._pool)),
    _PROCESS_POOL_LOOP: ("self", lambda it, manager: it.pool_workers(manager.processes.values())),
    **_each(_FUTURES, "Future.result Future.exception", "self", lambda it, one: it.runners([one])),
    **_each(_POOL, "ApplyResult.wait IMapIterator.next", "self", _Follower.workers_behind),
    **_each("subprocess:Popen.", "wait communicate", "self", _Follower.joined),
    **_each("queue:Queue.", "get put join", "self", _users_of("queue")),
    **_each("threading:Event.", "wait", "self", _users_of("event")),
    **_each("threading:Condition.", "wait", "self", _users_of("condition")),
    **_each("threading:Semaphore.", "acquire", "self", _users_of("semaphore")),
    **_each("threading:Barrier.", "wait", "self", _users_of("barrier")),
    **_each(
        "multiprocessing.queues:",
        "Queue.get Queue.put SimpleQueue.get SimpleQueue.put JoinableQueue.put JoinableQueue.join",
        "self",
        _Follower.queue_users,
    ),
    **_each(
        "multiprocessing.connection:_ConnectionBase.",
        "recv recv_bytes send poll",
        "self",
        _Follower.pipe_users,
    ),
}


def _stack_of(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _is_waiting_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _WAITING_PACKAGES


def _children() -> list[Any]:
    """Lists multiprocessing's children but a DataLoader's. active_children() would reap some."""
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    return sorted((it for it in children if not loaders.is_worker(it.pid)), key=lambda it: it.pid)


def _value_of(frame: FrameType, name: str) -> object:
    local = native.variable_of(frame, name)
    return frame.f_globals.get(name) if local is None else local


def _values_on_line(frame: FrameType) -> Iterator[object]:
    """Yields the values of the names on the frame's line, such as `self` and `self.lock`."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    for dotted in re.findall(r"[^\W\d][\w.]*", line.partition("#")[0]):
        first, *attributes = dotted.split(".")
        yield (value := _value_of(frame, first))
        for name in attributes:
            yield (value := inspect.getattr_static(value, name, None))


def _values_in(frame: FrameType) -> Iterator[object]:
    """Yields the variables, and the attributes of `self`, that the frame's code names."""
    code, owner = frame.f_code, native.variable_of(frame, "self")
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        yield native.variable_of(frame, name)
    for name in code.co_names:
        yield frame.f_globals.get(name)
        if owner is not None:
            yield inspect.getattr_static(owner, name, None)
