"""Runs the diagnostics that NCCL's RAS offers from 2.31 on, which cover the whole job."""

import contextlib
import os
import re
import socket
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from .._base import durations
from .evidence import Evidence

_LISTENING = "0A"
_MOST_LINES = 8
# NCCL tags with [INFO] both what is wrong and what it could not check or merely describes.
_FINDING = re.compile(r"NCCL DIAG \[INFO\] +(.*(?:detected|mismatch|errors|inactive|inconsist).*)")
_NEEDLESS = re.compile(r" in comm [\dxa-f/]+|\. (?:For |See |Follow ).*")


def diagnose(ranks: Collection[int]) -> Iterator[Evidence]:
    """Yields what NCCL finds wrong. `ranks` has the pids of the job's ranks on this host."""
    host, _, port = os.environ.get("NCCL_RAS_ADDR", "localhost:28028").rpartition(":")
    # Jobs on one host share RAS's port by default, so we ask only if our ranks alone listen on it.
    listeners = _listeners_on(int(port))
    if not listeners or not listeners <= _sockets_of(ranks):
        return
    address = host.strip("[]"), int(port)
    with socket.create_connection(address, durations.NCCL_DIAGNOSTICS) as connection:
        connection.sendall(b"diagnostics\n")
        for text in findings_in(connection.makefile(errors="replace")):
            yield Evidence("nccl", "note", "", f'NCCL\'s diagnostics say "{text}"')


def findings_in(lines: Iterable[str]) -> list[str]:
    """Returns each finding once, though NCCL repeats it for every communicator."""
    findings: dict[str, None] = {}
    for line in lines:
        # An older NCCL answers "ERROR: Unknown command", and leaves the connection open.
        if line.startswith(("ERROR", "BUSY")) or "RAS diagnostics completed" in line:
            break
        if (found := _FINDING.search(line)) and not re.search("No user action|: no ", line):
            findings[_NEEDLESS.sub("", found[1])] = None
    return list(findings)[:_MOST_LINES]


def _listeners_on(port: int) -> set[str]:
    listeners = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path(table).read_text().splitlines()):
                if row[3] == _LISTENING and row[1].endswith(f":{port:04X}"):
                    listeners.add(f"socket:[{row[9]}]")
    return listeners


def _sockets_of(pids: Collection[int]) -> set[str]:
    sockets = set()
    for descriptor in (each for pid in pids for each in Path(f"/proc/{pid}").glob("fd/*")):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(descriptor))
    return sockets
