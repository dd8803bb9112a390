"""Answers the ranks of one host, and exits when the last of them has gone.

A rank first sends a line with its GPU's bus id, and gets an empty line. Each further line asks for
the evidence: it has the milliseconds that the rank will wait, and "nccl" for NCCL's diagnostics.
The answer has a line for each Evidence, with tabs between the fields, and then an empty line.
"""

import contextlib
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

from . import gpus, infiniband, nccl
from .client import peer_of
from .evidence import Evidence, Read


class Source:
    """Reads one kind of device state on threads of its own, because a driver may never return.

    What a `lasting` source has found stays true, so a late result is given to the next request.
    """

    def __init__(self, watch: Callable[[], Read], *, lasting: bool) -> None:
        self._lasting = lasting
        self._read: Read = list
        self._found: list[Evidence] = []
        self._baseline = self._reading = _start(lambda: self._take_baseline(watch))

    def _take_baseline(self, watch: Callable[[], Read]) -> None:
        self._read = watch()

    def refresh(self) -> None:
        if self._reading is self._baseline or not self._reading.is_alive():
            self._found = self._found if self._lasting else []
            self._reading = _start(self._compare)

    def _compare(self) -> None:
        self._baseline.join()
        self._found = list(self._read())

    def found_by(self, deadline: float) -> list[Evidence]:
        self._reading.join(max(deadline - time.monotonic(), 0))
        return self._found


def _start(work: Callable[[], object]) -> threading.Thread:
    """Runs the work on a new thread, whose exception goes unseen, as our stderr is /dev/null."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _sources_of(gpu: str) -> list[Source]:
    lasting = {gpus.watch_xids, gpus.watch_memory}
    watches = (gpus.watch_xids, gpus.watch_memory, gpus.watch_clocks, gpus.watch_links)
    return [Source(functools.partial(each, gpu), lasting=each in lasting) for each in watches]


class Server:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # This guards the three dicts.
        self._pids: dict[socket.socket, int] = {}
        self._users: dict[socket.socket, str] = {}  # Each connected rank uses this GPU.
        self._gpus: dict[str, list[Source]] = {}
        self._ports = [
            Source(infiniband.watch_ports, lasting=False),
            Source(infiniband.watch_counters, lasting=True),
        ]
        self._nccl = Source(lambda: lambda: nccl.diagnose([*self._pids.values()]), lasting=True)

    def admit(self, connection: socket.socket) -> None:
        if (pid := peer_of(connection)) is None:
            connection.close()
            return
        with self._lock:
            self._pids[connection] = pid
        _start(lambda: self._serve(connection))

    def _serve(self, connection: socket.socket) -> None:
        # The clean-up below must always run, as a rank that stays listed keeps this program alive.
        with connection, contextlib.suppress(Exception):
            requests = connection.makefile()
            self._watch(connection, requests.readline().strip())
            connection.sendall(b"\n")
            for millis, *options in map(str.split, requests):
                found = self._evidence(int(millis) / 1000, with_nccl="nccl" in options)
                lines = ("\t".join(" ".join(field.split()) for field in each) for each in found)
                connection.sendall("".join(f"{line}\n" for line in (*lines, "")).encode())
        with self._lock:
            del self._pids[connection]
            self._users.pop(connection, None)
            if not self._pids:
                os._exit(0)

    def _watch(self, connection: socket.socket, gpu: str) -> None:
        """Starts to watch the GPU afresh, unless another connected rank already uses it."""
        with self._lock:
            if gpu not in self._users.values():
                self._gpus[gpu] = _sources_of(gpu)
            self._users[connection] = gpu

    def _evidence(self, patience: float, *, with_nccl: bool) -> list[Evidence]:
        deadline = time.monotonic() + patience
        with self._lock:
            sources = [each for own in self._gpus.values() for each in own] + self._ports
            sources += [self._nccl] * with_nccl
            for source in sources:
                source.refresh()
        return [each for source in sources for each in source.found_by(deadline)]


def main() -> None:
    """Accepts ranks on the listening socket that this program gets as its stdin."""
    if os.fork():  # A rank that waits for all its children must not have to wait for this one.
        os._exit(0)
    # We inherit a mask that blocks all signals from the thread that started us.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    listener, server = socket.socket(fileno=0), Server()
    while True:
        server.admit(listener.accept()[0])
