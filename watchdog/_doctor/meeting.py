"""Lets the doctor's ranks talk through the job's store, from child processes with deadlines."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from .._base.durations import DOCTOR_STORE, store_pause, wait_until
from .._discovery.address import await_listener
from .child import Child, run_bounded
from .finding import ProblemError
from .launch import Launch

if TYPE_CHECKING:
    from torch.distributed import Store

_T = TypeVar("_T")
_PREFIX = "collective-watchdog-doctor"
_hosted: list[Store] = []


class Meeting:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._where = f"{launch.address}:{launch.port}"
        self._run = 0
        self._pause = 2 * store_pause(launch.world_size)

    @contextlib.contextmanager
    def opened(self, wait: float) -> Iterator[None]:
        launch = self._launch
        with contextlib.ExitStack() as cleanup:
            if launch.rank == 0 and not launch.has_store:
                error = cleanup.enter_context(Child(self._host, wait)).outcome().error
                if error is not None:
                    raise ProblemError(
                        f"rank 0 cannot open the store at {self._where}: {_first_line(error)}",
                        "MASTER_ADDR must name rank 0's host, and MASTER_PORT must be free on it.",
                    )
            joined = run_bounded(partial(self._join, wait), wait + DOCTOR_STORE)
            if joined.value is None:
                raise ProblemError(
                    f"rank {launch.rank} on {socket.gethostname()} cannot reach the store at "
                    f"{self._where}: {_first_line(joined.error)}",
                    "Check that rank 0 has started, that MASTER_ADDR is its address as seen from "
                    "this host, and that no firewall blocks MASTER_PORT.",
                )
            self._run = joined.value
            yield

    def connect(self, topic: str, limit: float) -> Store:
        """Connects to the store. Call this only in a child process, because it can hang."""
        from torch.distributed import PrefixStore, TCPStore

        timeout = timedelta(seconds=limit)
        store = TCPStore(self._launch.address, self._launch.port, timeout=timeout)
        return PrefixStore(f"{_PREFIX}/{self._run}/{topic}", store)

    def gather(self, topic: str, own: Any, count: int, limit: float) -> list[Any]:
        """Gathers a value from `count` ranks, or from those that have come when the first rank has
        waited `limit` seconds. All ranks get the same list."""

        def exchange(store: Store) -> bytes:
            store.append("entries", json.dumps(own) + "\n")  # type: ignore[attr-defined, unused-ignore]
            if store.add("count", 1) < count:
                wait_until(lambda: store.check(["all"]), self._pause, limit)
            if store.check(["all"]):
                return store.get("all")
            return store.compare_set("all", "", store.get("entries").decode())

        return [json.loads(line) for line in self._call(topic, exchange, limit).splitlines()]

    def meet(self, topic: str, peers: list[int], limit: float) -> list[int]:
        """Waits for `peers` to reach this topic too, and returns those that have."""

        def exchange(store: Store) -> list[int]:
            store.set(str(self._launch.rank), "")
            wait_until(lambda: store.check([str(peer) for peer in peers]), self._pause, limit)
            return [peer for peer in peers if store.check([str(peer)])]

        return self._call(topic, exchange, limit)

    def leave(self, count: int) -> None:
        """Waits until all ranks have printed, since a launcher ends them all when one fails."""

        def exchange(store: Store) -> bool:
            if store.add("count", 1) >= count:
                store.set("all", "")
            store.wait(["all"])
            return True

        # A failure is ignored, because the store may end when the first rank leaves.
        run_bounded(lambda: exchange(self.connect("leave", DOCTOR_STORE)), DOCTOR_STORE)

    def _call(self, topic: str, use: Callable[[Store], _T], limit: float) -> _T:
        outcome = run_bounded(lambda: use(self.connect(topic, DOCTOR_STORE)), limit + DOCTOR_STORE)
        if outcome.value is None:
            raise ProblemError(
                f"rank {self._launch.rank} on {socket.gethostname()} lost the store at "
                f"{self._where}: {_first_line(outcome.error)}",
                "See whether rank 0 or its launcher has ended, and what it printed.",
            )
        return outcome.value

    def _host(self) -> None:
        from torch.distributed import TCPStore

        address, port = self._launch.address, self._launch.port
        _hosted.append(TCPStore(address, port, is_master=True, wait_for_workers=False))

    def _join(self, wait: float) -> int:
        """Connects, and returns this run's number, as torchrun's store keeps earlier runs' keys."""
        await_listener(self._launch.address, self._launch.port, wait)
        store = self.connect("runs", DOCTOR_STORE)
        return store.add(str(self._launch.rank), 1) if self._launch.has_store else 0


def _first_line(error: str | None) -> str:
    return (error or "").partition("\n")[0]
