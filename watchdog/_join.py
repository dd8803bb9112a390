"""Finds the other ranks' channel through the job's own store."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import parse_qs, urlparse

from torch.distributed import PrefixStore, Store, TCPStore

from . import _state
from ._address import choose_address

_KEY = "collective_watchdog/1"
_MOST_ROUNDS = 4
_MOST_DIALS = 3  # A few lost packets must not split the job for good.
_JOIN_TIME = 0.5  # seconds for which the job waits; the join goes on without it
_WIND_UP_TIME = 3.0  # seconds; longer than one dial
_LEADER_TIME = 8.0  # seconds from its claim to its invitation
_LAUNCHER_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK")
_SCHEDULER_VARIABLES = ("GROUP_RANK", "SLURM_PROCID", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")


@dataclass(frozen=True)
class Endpoint:
    """The TCP store that init_process_group is about to use."""

    host: str
    port: int
    rank: int
    size: int

    @property
    def serves(self) -> bool:
        return self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    @property
    def awaited(self) -> str:
        """The address that has to answer, unless it is our own."""
        return "" if self.serves else f"{self.host}:{self.port}"


def endpoint_of(url: str, rank: int, size: int) -> Endpoint | None:
    """None for another kind of store, and for arguments that torch is about to refuse."""
    try:
        parts = urlparse(url)
        query = {name: values[0] for name, values in parse_qs(parts.query).items()}
        rank = rank if rank != -1 else int(query.get("rank") or os.environ["RANK"])
        size = size if size != -1 else int(query.get("world_size") or os.environ["WORLD_SIZE"])
        if parts.scheme == "env":
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        elif parts.scheme == "tcp" and parts.hostname and parts.port:
            host, port = parts.hostname, parts.port
        else:
            return None
    except (KeyError, ValueError):
        return None
    return Endpoint(host, port, rank, size) if 0 <= rank < size <= 1 << 20 else None


def launcher_note() -> str:
    names = [name for name in _LAUNCHER_VARIABLES + _SCHEDULER_VARIABLES if name in os.environ]
    seen = " ".join(f"{name}={os.environ[name]}" for name in names)
    return f"Launcher variables seen: {seen or 'none'}"


class World:
    """This rank's place in one default group."""

    def __init__(
        self, rank: int, size: int, nonce: int, *, late: bool, endpoint: Endpoint | None
    ) -> None:
        self.rank, self.size, self.endpoint, self.pid = rank, size, endpoint, os.getpid()
        self.has_connected = False  # whether its backends have been tried
        self._nonce, self._late = nonce, late
        self._address, self._life = "", 0
        self._thread: threading.Thread | None = None
        self._joining = threading.Lock()  # Among our threads, for a whole join; then _opening.
        self._opening = threading.Lock()  # So that no channel is opened after cancel().
        self._cancelled = False
        _state.native.open_world(rank, size, nonce, "", late)  # Local timeouts hold from now on.

    def cancel(self) -> None:
        with self._opening if self.pid == os.getpid() else contextlib.nullcontext():
            self._cancelled = True

    def join(self, store: Store) -> None:
        if self.size > 1:
            # A call to a frozen store never returns, so the thread has to be expendable. We wait a
            # little because Gloo is about to block the store's one connection.
            self._thread = self._start(self._join, store)
            self.wait_for_join()

    def wait_for_join(self) -> None:
        if self._thread is not None:
            self._thread.join(_JOIN_TIME)

    @contextlib.contextmanager
    def joining_early(self) -> Iterator[None]:
        """The rank that serves the store gets it only once every rank has come, so it may never."""
        over = threading.Event()
        if self.endpoint is not None and self.endpoint.serves and self.size > 1:
            self._start(self._join_early, self.endpoint, over)
        try:
            yield
        finally:
            over.set()

    def _start(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        thread = threading.Thread(target=work, args=arguments, name="watchdog-join", daemon=True)
        thread.start()
        atexit.register(self._wind_up, thread)
        return thread

    def _wind_up(self, thread: threading.Thread) -> None:
        """A thread that returns from C++ while Python shuts down aborts the process."""
        self._cancelled = True
        thread.join(_WIND_UP_TIME)

    def _join_early(self, endpoint: Endpoint, over: threading.Event) -> None:
        while not over.wait(_JOIN_TIME):
            with contextlib.suppress(OSError, RuntimeError):
                # Torch would log a page for each attempt that fails.
                socket.create_connection((endpoint.host, endpoint.port), 1).close()
                store = TCPStore(
                    endpoint.host,
                    endpoint.port,
                    timeout=timedelta(seconds=10),
                    wait_for_workers=False,
                )
                if not over.is_set():
                    self._join(PrefixStore("default_pg", store))
                return

    def _join(self, store: Store) -> None:
        try:
            with self._joining:
                # After an early join, the ranks that have come since may show a better address.
                address = choose_address(_location_of(store), self.size)
                if address == self._address:
                    return
                self._address = address
                problem = self._meet(store)
        except Exception as error:
            problem = f"cannot use the job's store ({str(error).partition(chr(10))[0]})"
        if problem and not self._cancelled and _state.is_running():
            _state.logger.warning(
                "watchdog: rank %d %s, so it has only its own timeouts", self.rank, problem
            )

    def _listen(self) -> object:
        """Opens a new channel, and returns the invitation to it."""
        with self._opening:
            if self._cancelled:
                return None
            return _state.native.open_world(
                self.rank, self.size, self._nonce, self._address, self._late
            )

    def _meet(self, store: Store) -> str | None:
        """The first rank to claim a round leads it. A round from an earlier life is passed over.

        Only `add`, `set` and `get` are used, which every store has, and no `get` has to wait.
        """
        if (own := self._listen()) is None:
            return f"cannot listen at {self._address}"
        # A store can outlive a restart. Ranks of one life have nearly always come equally often.
        self._life = self._life or store.add(f"{_KEY}/lives/{self.rank}", 1)
        is_cut_off = False
        first = max(store.add(f"{_KEY}/rounds", 0), 1)
        for round_ in range(first, first + _MOST_ROUNDS):
            key = f"{_KEY}/{round_}"
            if self._cancelled:
                return None
            if store.add(f"{key}/claims", 1) == 1:
                # Only a channel that has followed nobody names the ranks that it does not hear.
                if round_ > first and not is_cut_off and (own := self._listen()) is None:
                    return f"cannot listen at {self._address}"
                store.set(f"{key}/invitation", json.dumps([self._life, own]))
                store.add(f"{key}/ready", 1)
                store.add(f"{_KEY}/rounds", 1)
                return None
            if self._becomes_set(store, f"{key}/ready"):
                life, invitation = json.loads(store.get(f"{key}/invitation"))
                for _ in range(_MOST_DIALS if life == self._life else 1):
                    if self._cancelled or _state.native.follow(*invitation):
                        return None
                is_cut_off = is_cut_off or life == self._life
        # The first coordinator names all who are cut off, in one warning.
        return None if is_cut_off else "cannot reach the other ranks' watchdogs"

    def _becomes_set(self, store: Store, key: str) -> bool:
        slept, gap = 0.0, 0.001
        while not self._cancelled and slept < _LEADER_TIME:
            if store.add(key, 0):
                return True
            time.sleep(gap)
            slept += gap
            gap = min(2 * gap, max(0.05, self.size / 4000))  # The store serves them all.
        return False


def _location_of(store: object) -> tuple[str, int] | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, TCPStore) else None
