"""Finds this user's watched processes on this host, and asks them about their jobs.

csrc/core/monitor/monitor_loop.cpp is the other end.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import struct
import threading
import time
from typing import NamedTuple

from .._base.durations import ASK_NEXT_RANK
from .schema import MOST_BYTES, SchemaError, Status, parse

_CREDENTIALS = struct.Struct("iII")


class Survey(NamedTuple):
    jobs: list[Status]
    # This says, by pid, why a process gave no status and no other answered for it.
    failures: dict[int, str]


def watched_pids() -> list[int]:
    prefix = f"@{_socket_name('')}".encode()
    with open("/proc/net/unix", "rb") as table:
        names = [line.split()[-1] for line in table]
    endings = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return sorted({int(ending) for ending in endings if ending.isdigit()})


def ranks_under(pids: list[int]) -> list[int]:
    """Replaces each process that is not watched, such as a launcher, by its watched descendants."""
    try:
        lineages = {pid: _lineage(pid) for pid in (watched_pids() if pids else ())}
    except OSError:
        lineages = {}
    found: list[int] = []
    for pid in pids:
        below = [rank for rank, lineage in lineages.items() if pid in lineage]
        found += below if below and pid not in lineages else [pid]
    return list(dict.fromkeys(found))


def _lineage(pid: int) -> list[int]:
    """Returns the process and its ancestors."""
    lineage = []
    with contextlib.suppress(OSError):
        while pid > 0:
            lineage.append(pid)
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
    return lineage


def survey(pids: list[int], limit: float, *, with_timelines: bool = False) -> Survey:
    """Asks these processes for their jobs' status, and returns each job once. A process gets
    `limit` seconds to answer, and a frozen one holds up no other."""
    answers: queue.SimpleQueue[tuple[int, Status | str]] = queue.SimpleQueue()
    found = Survey([], {})
    unasked = list(pids)
    awaited: set[int] = set()

    def ask(pid: int) -> None:
        answers.put((pid, _ask(pid, limit, with_timelines)))

    while unasked or awaited:
        if unasked:
            pid = unasked.pop(0)
            awaited.add(pid)
            threading.Thread(target=ask, args=[pid], daemon=True).start()
        try:
            pid, answer = answers.get(timeout=ASK_NEXT_RANK if unasked else None)
        except queue.Empty:
            continue
        if pid not in awaited:
            continue
        awaited.remove(pid)
        if isinstance(answer, str):
            found.failures[pid] = answer
            continue
        found.jobs.append(answer)
        for member in _pids_beside(pid, answer):
            awaited.discard(member)
            found.failures.pop(member, None)
            unasked = [each for each in unasked if each != member]
    return found


def _pids_beside(pid: int, status: Status) -> set[int]:
    """Returns the pids of the job's ranks on this host. Other hosts' pids mean nothing here."""
    hosts = {rank["host"] for rank in status["ranks"] if rank["pid"] == pid}
    hosts = hosts & {socket.gethostname()} or hosts
    return {rank["pid"] for rank in status["ranks"] if rank["pid"] and rank["host"] in hosts}


def _socket_name(pid: int | str) -> str:
    return f"collective-watchdog-{os.geteuid()}-{pid}"


def _ask(pid: int, limit: float, with_timelines: bool) -> Status | str:
    """Returns the status of the process's job, or else a phrase that says why there is none."""
    deadline = time.monotonic() + limit
    content = bytearray()
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(limit)
            # The rank reads nothing from us, so our socket's name asks for the timelines.
            if with_timelines:
                link.bind(f"\0collective-watchdog-timelines-{os.urandom(8).hex()}")
            link.connect(f"\0{_socket_name(pid)}")
            # Anyone can bind an abstract socket name, so we check who has answered.
            peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
                return "has a socket that belongs to another user"
            while len(content) <= MOST_BYTES and (block := link.recv(1 << 16)):
                content += block
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                link.settimeout(left)
        if not content:
            return "has no status to give: it has no process group now, or has lost its peers"
        return parse(bytes(content), Status)
    except ConnectionRefusedError:
        return "is not a watched process of this user on this host"
    # BlockingIOError means that earlier callers have filled the socket's backlog.
    except (TimeoutError, BlockingIOError):
        return f"does not answer within {limit:g} s: it may be stopped or frozen"
    except OSError as error:
        return f"cannot be asked: {error.strerror or error}"
    except SchemaError as error:
        return f"gave an answer that {error}"
