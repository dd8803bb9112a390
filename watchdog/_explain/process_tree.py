"""Finds the ranks among a launcher's processes."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import psutil

from .._outputs.terminal import CommandError
from .py_spy import SpiedThread, permission_error, read_threads

# Each launcher passes the rank and the world's size in one of these pairs of variables.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_LAUNCHERS = ("/torch/distributed/elastic/agent/", "/deepspeed/launcher/", "/accelerate/commands/")
_SPAWN = "/torch/multiprocessing/spawn.py"


class RankProcess(NamedTuple):
    process: psutil.Process
    rank: int | None  # The rank is None if no variable or argument gives it.
    world_size: int
    workers: list[psutil.Process]  # These are the workers of the rank's DataLoaders.


def find_ranks(pids: list[int], unread: list[str]) -> list[RankProcess]:
    found: dict[int, RankProcess] = {}
    for pid in pids:
        try:
            ranks = _ranks_under(psutil.Process(pid), unread)
        except psutil.NoSuchProcess:
            raise CommandError(f"there is no process {pid} on this host.") from None
        except psutil.AccessDenied as error:
            raise permission_error(error.pid or pid) from None
        if not ranks:
            reason = f" ({unread[0]})" if unread else ""
            raise CommandError(f"neither process {pid} nor any under it runs torch{reason}.")
        found |= {each.process.pid: each for each in ranks}
    return list(found.values())


def _ranks_under(process: psutil.Process, unread: list[str]) -> list[RankProcess]:
    own = _as_rank(process, unread) if has_loaded(process.pid, "libtorch_python") else None
    below: list[RankProcess] = []
    for child in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            below += [] if _is_worker(child) else _ranks_under(child, unread)
    if own is None:
        return below
    # A rank's helpers inherit its variables. Lightning's first rank starts the others.
    others = [each for each in below if each.rank not in (None, own.rank)]
    if own.rank is None and others and all(each.rank != 0 for each in others):
        own = own._replace(rank=0)
    return others if own.rank is None and others else [own, *others]


def has_loaded(pid: int, library: str) -> bool:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return library.encode() in maps.read()
    except PermissionError:
        raise permission_error(pid) from None
    except OSError:
        return False


def _is_worker(process: psutil.Process) -> bool:
    return bool(process.name() == "pt_data_worker")


def _as_rank(process: psutil.Process, unread: list[str]) -> RankProcess | None:
    """Returns None for a launcher, and for a process that py-spy cannot read."""
    try:
        threads = read_threads(process.pid)
    except ProcessLookupError as error:
        unread.append(f"py-spy cannot read process {process.pid}: {error}")
        return None
    stack = threads[0].stack if threads else ()
    rank = _spawned_as(threads[0]) if threads else None
    spawns = rank is None and any(frame.file.endswith(_SPAWN) for frame in stack)
    if spawns or any(part in frame.file for frame in stack for part in _LAUNCHERS):
        return None
    variables = {name: int(it) for name, it in process.environ().items() if _is_number(it)}
    size = 0
    for rank_name, size_name in _VARIABLES:
        if rank_name in variables and (rank is None or rank_name == "RANK"):
            rank, size = variables[rank_name], variables.get(size_name, 0)
            break
    if rank is None and variables.get("NODE_RANK", 0) == 0 and "LOCAL_RANK" in variables:
        rank, size = variables["LOCAL_RANK"], variables.get("WORLD_SIZE", 0)
    workers = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            workers += [child] if _is_worker(child) else []
    return RankProcess(process, rank, size, workers)


def _spawned_as(main: SpiedThread) -> int | None:
    """Returns the index that mp.spawn passed to this process, which no variable holds."""
    for frame, variables in zip(main.stack, main.variables, strict=True):
        if frame.file.endswith(_SPAWN) and _is_number(variables.get("i", "")):
            return int(variables["i"]) if frame.function == "_wrap" else None
    return None


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 8
