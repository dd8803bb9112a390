"""Looks at the ranks of a job on this host, several times, to tell which of them wait."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import TYPE_CHECKING

import psutil

from .._base.durations import BETWEEN_STACK_LOOKS
from .._build import load_core
from .._outputs.terminal import CommandError
from .._reports import schema
from .._torch.flight_recorder import Stack
from .model import LooseWait, Thread
from .process_tree import RankProcess, find_ranks, has_loaded
from .processes import saved_thread
from .py_spy import SpiedThread, read_threads
from .stacks import likely_wait_in, seems_to_await_device

if TYPE_CHECKING:
    from .._native import Activity

_LOOKS = 5
_MOST_WORKERS = 16

# A look is the threads' stacks, and how often the main thread has slept so far.
_Look = tuple[list[SpiedThread], int]


def look_at_processes(pids: list[int], gaps: list[str]) -> list[schema.Process]:
    ranks = find_ranks(pids, gaps)
    if unknown := [each.process.pid for each in ranks if each.rank is None]:
        if len(ranks) > 1:
            raise CommandError(
                f"process {unknown[0]} was started without RANK, so its rank is unknown. Give its "
                "dumps or logs instead."
            )
        ranks = [ranks[0]._replace(rank=0)]
    looks: dict[int, list[_Look]] = {each.process.pid: [] for each in ranks}
    for look in range(_LOOKS):
        time.sleep(BETWEEN_STACK_LOOKS if look else 0)
        for each in ranks:
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                threads = read_threads(each.process.pid)
                looks[each.process.pid].append((threads, each.process.num_ctx_switches().voluntary))
    seen = [each for each in ranks if len(looks[each.process.pid]) == _LOOKS]
    if not seen:
        raise CommandError("the job's processes ended while they were being read.")
    processes = [_describe(each, looks[each.process.pid]) for each in seen]
    if any(each["waits_in"] == "" for each in processes):
        gaps.append("whether a wait for the GPU or for a handle lasts: ask again in a minute")
    return processes


def _describe(rank: RankProcess, looks: list[_Look]) -> schema.Process:
    pid, threads = rank.process.pid, looks[-1][0]
    activity = load_core().activity_of(pid)
    wait = _wait_of(looks, activity, uses_gpu=has_loaded(pid, "libcuda.so")) if threads else None
    is_frozen = False
    with contextlib.suppress(psutil.NoSuchProcess):
        is_frozen = rank.process.status() == psutil.STATUS_STOPPED
    return {
        "rank": rank.rank or 0,
        "world_size": rank.world_size,
        "host": socket.gethostname(),
        "pid": pid,
        "frozen": is_frozen,
        "waits_in": None if wait is None else wait.op,
        "seems_default": wait is not None and wait.seems_default,
        "peer": wait and wait.peer,
        "threads": [
            saved_thread(
                Thread(each.name, "" if at else activity.words, each.stack), is_main=at == 0
            )
            for at, each in enumerate(threads[:64])
        ],
        "workers": [] if wait else _busy_workers(rank),
    }


def _wait_of(looks: list[_Look], activity: Activity, *, uses_gpu: bool) -> LooseWait | None:
    """Returns the rank's wait, if every sample of its stack has the same call and variables."""
    mains = [threads[0] for threads, _ in looks if threads]
    main = mains[0]
    if any(each != main for each in mains):
        return None
    if uses_gpu and activity != activity.ASLEEP and seems_to_await_device(main.stack):
        return LooseWait("", main.stack, seems_default=True)
    has_woken = len({sleeps for _, sleeps in looks}) > 1
    is_locked = activity == activity.ON_LOCK
    computes = not is_locked and bool(main.stack) and "/torch/autograd/" in main.stack[0].file
    wait = None if computes or (has_woken and is_locked) else likely_wait_in(main.stack)
    if wait is None or wait.op not in ("send", "recv"):
        return wait
    peer = main.variables[0].get("dst" if wait.op == "send" else "src", "")
    return wait._replace(peer=int(peer)) if peer.isdecimal() and len(peer) < 7 else wait


def _busy_workers(rank: RankProcess) -> list[schema.Worker]:
    workers: list[schema.Worker] = []
    for process in rank.workers[:_MOST_WORKERS]:
        with contextlib.suppress(ProcessLookupError, IndexError):
            stack = _inside_worker_loop(read_threads(process.pid)[0].stack)
            activity = load_core().activity_of(process.pid).words
            if stack and not stack[-1].file.endswith("/queues.py"):
                saved = saved_thread(Thread("", activity, stack), is_main=True)
                workers.append(
                    {
                        "pid": process.pid,
                        "sample": None,
                        "activity": activity,
                        "stack": saved["stack"],
                    }
                )
    return workers


def _inside_worker_loop(stack: Stack) -> Stack:
    """Cuts off the outer frames, which the worker inherited from the rank that forked it."""
    functions = [frame.function for frame in stack]
    return stack[: functions.index("_worker_loop")] if "_worker_loop" in functions else stack
