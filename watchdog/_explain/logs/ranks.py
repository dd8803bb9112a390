"""Finds the global rank of a process from its other names, where the logs leave no doubt."""

from __future__ import annotations

import os
import re
import signal
from collections import defaultdict
from collections.abc import Hashable

from ..names import families_of_logs
from .events import Event, Kind, Process
from .runs import Log


class Ranks:
    """Joins the names that the logs of one run give their processes."""

    def __init__(self, logs: list[Log], world_size: int) -> None:
        named = {log.path: _processes_in(log) for log in logs}
        everyone = set().union(*named.values())
        ranks = {it.rank for it in everyone if it.rank is not None}
        tasks = {it.task for it in everyone if it.task is not None}
        events = [it for log in logs for it in log.run.events.values()]
        is_mpi = any("task" in it.fields for it in events)
        size = max([world_size, *(log.run.world_size for log in logs)])
        self._is_group_the_world = _is_group_the_world(events, ranks, size)
        self._are_tasks_ranks = (
            not any(map(_has_launcher, logs))
            and all(it.task == it.rank for it in everyone if None not in (it.task, it.rank))
            and (is_mpi or max(tasks, default=0) >= max(ranks | {1}))
        )
        self._candidates: defaultdict[Hashable, set[int]] = defaultdict(set)
        for path, processes in named.items():
            for it in processes:
                self._learn(path, it)
        # mp.spawn and Lightning log only local ranks. On one host, we take those for global ranks.
        is_torchruns = any("(exitcode" in it.text for it in events)
        if len(logs) == 1 and not is_torchruns and len({it.node for it in everyone}) == 1:
            self._candidates.setdefault(logs[0].path, {0})
        self.of_files = _ranks_of_files(logs, named)

    def _learn(self, path: str, process: Process) -> None:
        if process.rank is not None and process.pid:
            self._candidates["pid", path, process.pid].add(process.rank)
        if process.rank is not None and process.local_rank is not None:
            for key in (path, (path, process.node)):
                self._candidates[key].add(process.rank - process.local_rank)

    def _sole(self, *keys: Hashable) -> int | None:
        found = (min(it) for key in keys if len(it := self._candidates.get(key, ())) == 1)
        return next(found, None)

    def rank_of(self, path: str, process: Process) -> int | None:
        if process.rank is not None:
            return process.rank
        if (rank := self._sole(("pid", path, process.pid))) is not None:
            return rank
        first = self._sole((path, process.node), *[path] * (process.node == ("", None)))
        if process.local_rank is not None and first is not None:
            return max(first + process.local_rank, 0)
        if process.task is not None and self._are_tasks_ranks:
            return process.task
        # Before torch 2.2, a timeout's message has only the rank within the call's group.
        if path not in self.of_files and self._is_group_the_world:
            return process.group_rank
        return self.of_files.get(path)


def _is_group_the_world(events: list[Event], ranks: set[int], size: int) -> bool:
    """Returns whether NCCL's "[Rank N]", which counts within a group, is the global rank."""
    untagged = [it for it in events if it.process.rank is None and it.is_fatal]
    numbers = {it.process.group_rank for it in untagged if it.process.group_rank is not None}
    calls = {seq for it in untagged for seq in re.findall(r"SeqNum=(\d+),", it.text)}
    endings = [it for it in events if it.kind in (Kind.ENDED, Kind.STOPPED)]
    has_tags = any(
        it.process.rank is not None and it.kind is not Kind.ENDED and it.is_fatal for it in events
    )
    if has_tags or not numbers or len(calls) > 1:
        return False
    aborted = {it.process.rank for it in endings if it.code == -signal.SIGABRT} - {None}
    # A launcher lists the pids of all its ranks as it ends them.
    if ranks and any(it.kind is Kind.STOPPED for it in endings):
        size = size or len({it.process.pid for it in endings} - {0})
    # Only a group of all ranks has a member with the job's highest number.
    return numbers == aborted or max(numbers) == size - 1 >= max(ranks, default=0)


def _processes_in(log: Log) -> set[Process]:
    return {*log.run.writers, *(event.process for event in log.run.events.values())}


def _has_launcher(log: Log) -> bool:
    """Returns whether the log is that of a program that started several ranks."""
    return any(it.local_rank is not None for it in log.run.writers) or any(
        (it.process.local_rank is not None and it.kind is Kind.ENDED)
        or it.kind is Kind.STOPPED
        or (it.kind is Kind.STARTED and not it.fields)
        for it in log.run.events.values()
    )


def _ranks_of_files(logs: list[Log], named: dict[str, set[Process]]) -> dict[str, int]:
    seen = {path: {it.rank for it in own if it.rank is not None} for path, own in named.items()}
    shared = {log.path for log in logs if _has_launcher(log) or len(seen[log.path]) > 1}
    ranks = {path: min(own) for path, own in seen.items() if own and path not in shared}
    # The number in a file's name is no global rank if the file holds other ranks' lines, or if
    # several folders repeat the number, as they do for each node's local ranks.
    by_name: dict[str, int] = {}
    folders = defaultdict(set)
    for family in families_of_logs(seen):
        for path, rank in family.items():
            folders[rank].add(os.path.dirname(path))
        if all(seen[path] <= {rank} and path not in shared for path, rank in family.items()):
            by_name |= family
    are_local = any(len(each) > 1 for each in folders.values())
    return (ranks if len(set(ranks.values())) > 1 else {}) | ({} if are_local else by_name)
