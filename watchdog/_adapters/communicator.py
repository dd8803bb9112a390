"""Watches communicators that a library declares outside torch.distributed. Imports no torch."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from .._base import durations
from .._discovery.address import await_listener
from .._session import logger, session

if TYPE_CHECKING:
    from .._discovery.join import Outside, Store, World
    from .._native import DeclaredLanes

_MOST_RANKS = 1 << 20
_OPS = dict.fromkeys((
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather",
    "scatter", "barrier", "send", "recv", "join",
))  # fmt: skip
# The core knows each operator by its name in capitals.
_OPERATORS = {
    name: (name or "").upper()
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", None)
}
_TAKES_PEER = frozenset(("broadcast", "reduce", "gather", "scatter", "send", "recv"))

_open: weakref.WeakValueDictionary[int, Communicator] = weakref.WeakValueDictionary()
# This caches the core's number for each dtype, and its size in bytes.
_dtypes: dict[object, tuple[int, int]] = {}


class Call:
    """Stands for a call that has begun. Wait for it inside `with`, which ends the call.

    This class serves calls that are not watched. The extension's object has the same methods.
    """

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def done(self) -> None:
        """Ends a call for which no thread had to wait."""


class Communicator:
    """Has the calls of a communicator outside torch.distributed watched. Every member declares it.

        watched = watchdog.Communicator("experts", rank, size, store=store)
        with watched.call("all_reduce", tensor):
            library.all_reduce(tensor)

    It does nothing while the watchdog is off, so a library can always use it.

    Args:
        name: What messages call it.
        rank: This process's, from 0.
        size: How many members it has.
        store: Where they meet: a torch.distributed.Store, or anything with its `add`, `get` and
            `set`. Communicators that share one need different names.
        address: In place of a store, "host:port", at which rank 0 serves one.
        by_name: Whether collectives meet by their names, in any order, and not in turn.
        abort: Frees the threads that wait in its calls. It runs after a verdict, on a thread of its
            own. Without it, a rank that no signal can interrupt prints the report and exits.
    """

    __module__ = "watchdog"

    def __init__(
        self,
        name: str,
        rank: int,
        size: int,
        *,
        store: Store | None = None,
        address: str | None = None,
        by_name: bool = False,
        abort: Callable[[], object] | None = None,
    ) -> None:
        if not isinstance(name, str) or name in ("", "default"):
            raise ValueError(f"a communicator needs a name, other than 'default', not {name!r}")
        if not (
            isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size <= _MOST_RANKS
        ):
            raise ValueError(
                f"rank and size must be whole numbers with 0 <= rank < size <= {_MOST_RANKS}, "
                f"not {rank!r} and {size!r}"
            )
        if (store is None) == (address is None):
            raise ValueError("a communicator needs either a store or an address, to meet at")
        if store is not None and not all(hasattr(store, each) for each in ("add", "get", "set")):
            raise TypeError(f"store must have the methods add, get and set, which {store!r} lacks")
        if abort is not None and not callable(abort):
            raise TypeError(f"abort must be callable, not {abort!r}")
        self._name, self._rank, self._size = name, rank, size
        self._store, self._address = store, ("", 0) if address is None else _parse(address)
        self._by_name, self._abort = by_name, abort
        self._outside: Outside | None = None
        self._pid = os.getpid()
        self._world: World | None = None
        self._lanes: DeclaredLanes | None = None
        self._begin: Callable[..., Call] | None = None
        self._has_missed_calls = False
        _open[id(self)] = self
        if session.settings is not None:
            self._watch(late=False)

    def call(
        self,
        op: str,
        data: Any = None,
        *,
        peer: int | None = None,
        operator: str | None = None,
        name: str | None = None,
        stream: Any = None,
        may_give_up: bool = False,
    ) -> Call:
        """Notes that a call begins. Make it, or wait for it, inside `with` on the result.

        Args:
            op: Such as "all_reduce" or "send". docs/other-communicators.md lists them.
            data: A tensor or an array whose size, and in a reduction whose dtype, must be the same
                on every rank; or that size in bytes. Leave it out where they may differ.
            peer: The root, or the other end of a send or a recv.
            operator: That of a reduction, such as "sum".
            name: What the call is for, and under `by_name` what it meets by.
            stream: The torch.cuda.Stream that it is launched on. It then ends when that stream has
                got past all that was launched inside `with`.
            may_give_up: The wait has a timeout of its own, or lets its thread do other work, so it
                proves no deadlock. Under asyncio that is understood.

        Raises:
            HangError: Here or at the end of `with`, once a verdict has failed the communicator.
        """
        if op not in _OPS or (op == "join" and not self._by_name):
            raise ValueError(
                f"op must be one of {', '.join(_OPS)} (the last with by_name), not {op!r}"
            )
        if operator not in _OPERATORS:
            raise ValueError(
                f"operator must be one of {', '.join(filter(None, _OPERATORS))}, not {operator!r}"
            )
        if peer is None:
            if op == "send" or op == "recv":
                raise ValueError(f"{op} needs a peer")
            peer = -1
        elif op not in _TAKES_PEER or not 0 <= peer < self._size:
            raise ValueError(f"{op} among {self._size} ranks cannot have the peer {peer!r}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"the name of a call must be a string, not {name!r}")
        size = -1 if data is None else getattr(data, "nbytes", data)
        if data is not None and not (isinstance(size, int) and 0 <= size < 1 << 63):
            raise TypeError(f"data must be a tensor, an array or a size in bytes, not {data!r:.80}")
        if stream is None:
            stream_id, device = None, 0
        elif hasattr(stream, "cuda_stream"):
            stream_id, device = stream.stream_id, stream.device_index
        else:
            raise TypeError(f"stream must be a torch.cuda.Stream, not {stream!r}")
        if (begin := self._begin) is None:
            self._has_missed_calls = True
            return Call()
        dtype = getattr(data, "dtype", None)
        number, width = _dtypes.get(dtype) or _learn(dtype)
        events = sys.modules.get("asyncio.events")
        return begin(
            op,
            number,
            _OPERATORS[operator],
            peer,
            size // width,
            size,
            name,
            stream_id,
            device,
            bool(may_give_up or (events and events._get_running_loop())),
        )

    def close(self) -> None:
        """Says that this rank makes no more calls. It first waits briefly to find the others.

        Dropping the last reference closes it too, and never waits.
        """
        _open.pop(id(self), None)
        if self._world is not None:
            # A rank that left before the others found it could not be named as gone.
            self._world.wait_for_join(durations.LAST_JOIN)
        if (lanes := self._unwatch()) is not None:
            lanes.close()

    def __del__(self) -> None:
        if getattr(self, "_lanes", None) is not None:
            self._lanes.close()  # type: ignore[union-attr]

    def _watch(self, *, late: bool) -> None:
        from .._discovery.join import Outside, World
        from .._discovery.lent_store import must_be_lent

        session.become_rank()
        leader = getattr(self._store, "only_leader", None)
        outside = self._outside = self._outside or Outside(
            self._name, may_be_home=True, leader=leader, server=0 if self._address[0] else None
        )
        self._lanes = session.native.declare(
            outside.id, self._name, self._rank, self._size, self._by_name
        )
        if self._lanes is not None:
            if self._has_missed_calls:
                self._lanes.lose_count()
            self._begin = self._lanes.beginner()
            self._world = World(self._rank, self._size, outside, late=late)
            connect = functools.partial(_connect, weakref.ref(self), self._world)
            self._world.join(connect() if must_be_lent(self._store) else connect)

    def _lose_count(self) -> None:
        self._has_missed_calls = True
        if self._lanes is not None:
            self._lanes.lose_count()

    def _unwatch(self) -> DeclaredLanes | None:
        """Stops recording calls, and returns the core's record of them without closing it."""
        if self._world is not None:
            self._world.cancel()
        lanes, self._world, self._lanes, self._begin = self._lanes, None, None, None
        return lanes


class _Prefixed:
    """Prefixes the keys of any store, whereas torch's PrefixStore takes only torch's stores."""

    def __init__(self, prefix: str, store: Store) -> None:
        self._prefix, self.underlying_store = prefix, store

    def add(self, key: str, amount: int, /) -> int:
        return self.underlying_store.add(f"{self._prefix}/{key}", amount)

    def get(self, key: str, /) -> bytes:
        return self.underlying_store.get(f"{self._prefix}/{key}")

    def set(self, key: str, value: str, /) -> None:
        self.underlying_store.set(f"{self._prefix}/{key}", value)


def watch_all() -> None:
    """Starts to watch the communicators that were declared before enable()."""
    for communicator in list(_open.values()):
        if communicator._pid == os.getpid() and communicator._begin is None:
            communicator._watch(late=True)


def unwatch_all() -> None:
    """Stops watching without closing, so that the other members do not think that this rank
    left."""
    for communicator in list(_open.values()):
        communicator._unwatch()
        communicator._has_missed_calls = True


def abort(world: int) -> None:
    for communicator in list(_open.values()):
        if communicator._world is not None and communicator._world.id == world:
            callback, communicator._abort = communicator._abort, None
            try:
                if callback is not None:
                    callback()
            except Exception:
                logger.exception("watchdog: the abort of %r failed", communicator._name)


def _learn(dtype: Any) -> tuple[int, int]:
    number = session.native.dtype_named(str(dtype).removeprefix("torch."))
    _dtypes[dtype] = number, max(getattr(dtype, "itemsize", 1), 1)
    return _dtypes[dtype]


def _parse(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip().removeprefix('tcp://')}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except (AttributeError, ValueError):
        pass
    raise ValueError(f'address must be "host:port", not {address!r}')


def _connect(reference: weakref.ref[Communicator], world: World) -> Store:
    """Connects to the store. A weak reference lets the job drop the communicator meanwhile."""
    from torch.distributed import TCPStore

    def alive() -> Communicator:
        if (communicator := reference()) is None or world.is_cancelled:
            raise RuntimeError("the communicator has been closed")
        return communicator

    communicator = alive()
    if communicator._store is None:
        (host, port), serves = communicator._address, world.rank == 0
        if not serves:
            del communicator
            await_listener(host, port, durations.STORE_START, on_retry=alive)
            communicator = alive()
        timeout = timedelta(seconds=durations.STORE_REQUEST)
        communicator._store = TCPStore(
            host, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True
        )
    return _Prefixed(communicator._name, communicator._store)
