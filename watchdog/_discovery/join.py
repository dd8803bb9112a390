"""Uses the job's store to connect the watchdogs of all ranks of a group to each other."""

import atexit
import contextlib
import itertools
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol
from urllib.parse import parse_qs, urlparse

from torch.distributed import PrefixStore, TCPStore

from .. import _native as native
from .._base import durations
from .._session import logger, session
from .._torch import private
from . import job
from .address import LOOPBACK, await_listener, choose_address
from .lent_store import LentStore, must_be_lent

_KEY = "collective_watchdog/1"
_MOST_ROUNDS = 4
_MOST_DIALS = 3  # A few lost packets must not split the job for good.
_LAUNCHER_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK")
_SCHEDULER_VARIABLES = ("GROUP_RANK", "SLURM_PROCID", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")


class Store(Protocol):
    def add(self, key: str, amount: int, /) -> int: ...
    def get(self, key: str, /) -> bytes: ...
    def set(self, key: str, value: str, /) -> None: ...


def random_id() -> int:
    return int.from_bytes(os.urandom(8), "little") | 1


@dataclass
class Outside:
    """Describes a group or communicator whose ranks are numbered apart from the default group's."""

    name: str
    id: int = field(default_factory=random_id)  # The id is local to this process.
    # If true, and the job has no default group, this world's coordinator also times DataLoader
    # fetches and sections.
    may_be_home: bool = False
    # If set, only this rank may coordinate, because the store has no atomic add for an election.
    leader: int | None = None
    server: int | None = None  # This rank serves the store, if that is known.
    is_on_one_host: bool = False
    nonce: int = field(default_factory=random_id)
    life: int = 0  # This counts the times that this rank has joined through the same store.


@dataclass(frozen=True)
class Endpoint:
    """Describes the TCP store that init_process_group is about to use."""

    host: str
    port: int
    rank: int
    size: int

    @property
    def serves(self) -> bool:
        return self.rank == 0 and not private.leaves_store_to_agent(self.host, self.port)

    @property
    def host_note(self) -> str:
        """Says in one sentence who is to host the store."""
        store = f"the store at {self.host}:{self.port}"
        if not private.leaves_store_to_agent(self.host, self.port):
            return f"Rank 0 is to host {store}. "
        if (agents := job.port_at_start()) == str(self.port):
            return f"The agent of torchrun's first node is to host {store}. "
        return f"No rank hosts {store}: torch leaves that to torchrun, which uses port {agents}. "

    @property
    def awaited(self) -> str:
        """Returns the store's address that this rank waits for, or "" if it serves the store."""
        return "" if self.serves else f"{self.host}:{self.port}"


def endpoint_of(url: str, rank: int, size: int) -> Endpoint | None:
    """Returns None for another kind of store, and for arguments that torch is about to refuse."""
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
    """Connects this rank's watchdog to the others of the default group, or of an outside one."""

    def __init__(
        self,
        rank: int,
        size: int,
        outside: Outside | None = None,
        *,
        nonce: int = 0,
        late: bool = False,
        endpoint: Endpoint | None = None,
    ) -> None:
        self.id = outside.id if outside else 0
        self._outside = outside
        self.rank, self.size, self.endpoint, self.pid = rank, size, endpoint, os.getpid()
        self.has_connected = False  # This is set once torch has begun to make the default group.
        self._nonce, self._late = outside.nonce if outside else nonce, late
        self._address, self._life = "", 0
        self._thread: threading.Thread | None = None
        # A whole join holds this lock, and takes it before `_opening`.
        self._joining = threading.Lock()
        self._opening = threading.Lock()  # This keeps a channel from opening after cancel().
        self.is_cancelled = False
        self._open()  # This rank's own timeouts apply from now on, even if it finds no other.

    def cancel(self) -> None:
        with self._opening if self.pid == os.getpid() else contextlib.nullcontext():
            self.is_cancelled = True

    def join(self, store: Store | Callable[[], Store]) -> None:
        """Finds the other ranks on a thread. `store` may be a function that connects to it."""
        if self.size < 2:
            return
        # A call to a frozen store never returns, so we make ours on a thread that we can abandon.
        lent = LentStore(store) if must_be_lent(store) else None
        self._thread = self._start(self._join, lent or store)
        if self._thread is None:
            self._warn("cannot start a thread to find the other ranks")
        elif lent is not None:
            lent.serve(self._thread, durations.LENDING)
        else:  # We wait briefly for the join, as Gloo is about to block the store's one connection.
            self.wait_for_join()

    def wait_for_join(self, seconds: float = durations.JOIN) -> None:
        if self._thread is not None:
            self._thread.join(seconds)

    @contextlib.contextmanager
    def joining_early(self) -> Iterator[None]:
        """Lets the rank that serves the store join the other watchdogs during torch's rendezvous,
        so that it can name missing ranks. Torch returns the store only after all have come."""
        over = threading.Event()
        if self.endpoint is not None and self.endpoint.serves and self.size > 1:
            self._start(self._join_early, self.endpoint, over)
        try:
            yield
        finally:
            over.set()

    def _start(self, work: Callable[..., None], *arguments: object) -> threading.Thread | None:
        thread = threading.Thread(target=work, args=arguments, name="watchdog-join", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # The process has too many threads, or it is Python 3.12.1 and main has returned.
            return None
        _joining[thread] = weakref.ref(self)
        atexit.unregister(_wind_up)  # Registering again makes our exit hook run before the others.
        atexit.register(_wind_up)
        return thread

    def _join_early(self, endpoint: Endpoint, over: threading.Event) -> None:
        while not over.wait(durations.JOIN):
            with contextlib.suppress(OSError, RuntimeError):
                await_listener(endpoint.host, endpoint.port, limit=0)
                timeout = timedelta(seconds=durations.STORE_REQUEST)
                store = TCPStore(
                    endpoint.host, endpoint.port, timeout=timeout, wait_for_workers=False
                )
                if not over.is_set():
                    self._join(PrefixStore("default_pg", store))
                return

    def _join(self, given: Store | Callable[[], Store]) -> None:
        try:
            store = given() if callable(given) else given
            with self._joining:
                # A second join picks our address again, as new peers may show a better one.
                address = self._choose_address(store)
                if address == self._address:
                    return
                self._address = address
                problem = self._meet(store)
        except Exception as error:
            reason = session.masked(str(error)).partition("\n")[0]
            problem = f"cannot use the job's store ({reason})"
        if problem:
            self._warn(problem)

    def _warn(self, problem: str) -> None:
        if not self.is_cancelled and native.is_in_world(self.id):
            of = f" of {self._outside.name!r}" if self._outside else ""
            logger.warning(
                "watchdog: rank %d%s %s, so it has only its own timeouts", self.rank, of, problem
            )

    def _choose_address(self, store: Store) -> str:
        if self._outside and self._outside.is_on_one_host:
            return LOOPBACK
        return choose_address(_location_of(store), None if self._outside else self.size)

    def _open(self) -> object:
        outside = self._outside or Outside("", 0)
        identity = {
            "rank": self.rank,
            "world_size": self.size,
            "nonce": self._nonce,
            "address": {"host": self._address},
            "world": outside.name,
        }
        return native.open_world(identity, outside.id, self._late, outside.may_be_home)

    def _listen(self) -> object:
        """Listens for the other ranks' watchdogs. Returns the address and token that they need."""
        with self._opening:
            return None if self.is_cancelled else self._open()

    def _meet(self, store: Store) -> str | None:
        """Elects the coordinator, and connects to it. Returns what went wrong, if anything. The
        first rank to claim a round publishes its address. If that does not answer, as after a
        restart, the others go on to the next round.

        Only `add`, `set` and `get` are used, which every store has, and no `get` has to wait.
        """
        if (own := self._listen()) is None:
            return f"cannot listen at {self._address}"
        # A store can outlive a restart. Each rank counts its joins, its "lives", to tell the runs
        # apart.
        prefix = _KEY
        if (outside := self._outside) is None:
            self._life = self._life or store.add(f"{prefix}/lives/{self.rank}", 1)
        else:  # Several communicators may use one store at once, so each gets keys of its own.
            prefix += f"/of {self.size}"
            outside.life = outside.life or store.add(f"{prefix}/lives/{self.rank}", 1)
            prefix += f"/life {outside.life}"
            # The store's server should coordinate, as another rank may leave before peers connect.
            if outside.server not in (None, self.rank):
                self._becomes_set(store, f"{prefix}/rounds", durations.HEAD_START)
        is_cut_off = False
        may_lead = self._outside is None or self._outside.leader in (None, self.rank)
        first = max(store.add(f"{prefix}/rounds", 0), 1)
        for round_ in range(first, first + _MOST_ROUNDS):
            key = f"{prefix}/{round_}"
            if self.is_cancelled:
                return None
            if may_lead and store.add(f"{key}/claims", 1) == 1:
                # A coordinator names missing ranks only if it has not tried to follow another, so
                # we listen afresh.
                if round_ > first and not is_cut_off and (own := self._listen()) is None:
                    return f"cannot listen at {self._address}"
                store.set(f"{key}/invitation", json.dumps([self._life, own]))
                store.add(f"{key}/ready", 1)
                store.add(f"{prefix}/rounds", 1)
                return None
            if self._becomes_set(store, f"{key}/ready"):
                life, invitation = json.loads(store.get(f"{key}/invitation"))
                for _ in range(_MOST_DIALS if life == self._life else 1):
                    if self.is_cancelled or native.follow(self.id, invitation):
                        return None
                is_cut_off = is_cut_off or life == self._life
        # A rank that is cut off stays quiet, because the coordinator warns of all such ranks.
        return None if is_cut_off else "cannot reach the other ranks' watchdogs"

    def _becomes_set(self, store: Store, key: str, seconds: float = durations.INVITATION) -> bool:
        # Only the time asleep counts, so that a slow store does not make us give up early.
        pauses = durations.back_off(durations.store_pause(self.size))
        attempts = itertools.takewhile(
            lambda slept: not self.is_cancelled and slept < seconds, pauses
        )
        return any(store.add(key, 0) for _ in attempts)


_joining: weakref.WeakKeyDictionary[threading.Thread, weakref.ref[World]] = (
    weakref.WeakKeyDictionary()
)


def _wind_up() -> None:
    """Ends our joining threads, because one that leaves C++ during Python's shutdown aborts."""
    for thread, reference in list(_joining.items()):
        if (world := reference()) is not None:
            world.cancel()
        thread.join(durations.WIND_UP)


def _location_of(store: object) -> tuple[str, int] | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host, port = getattr(store, "host", None), getattr(store, "port", None)
    return (host, port) if isinstance(host, str) and isinstance(port, int) else None
