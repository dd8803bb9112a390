"""Has the job's thread make our calls to a store that may not be thread-safe."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from torch.distributed import FileStore, HashStore, PrefixStore, Store, TCPStore

from .._base import durations


def must_be_lent(store: object) -> bool:
    """Returns whether the store may not be thread-safe, so that our thread must not call it."""
    while type(store) is PrefixStore or not isinstance(store, Store):
        if (store := getattr(store, "underlying_store", None)) is None:
            return False
    return type(store) not in (TCPStore, FileStore, HashStore)


class LentStore:
    """Passes our thread's store calls to the job's own thread, which makes them inside `serve`."""

    def __init__(self, store: Any) -> None:
        self.underlying_store = store
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_returned = False

    def add(self, key: str, amount: int, /) -> int:
        return int(self._ask(lambda: self.underlying_store.add(key, amount)))

    def get(self, key: str, /) -> bytes:
        return bytes(self._ask(lambda: self.underlying_store.get(key)))

    def set(self, key: str, value: str, /) -> None:
        self._ask(lambda: self.underlying_store.set(key, value))

    def serve(self, borrower: threading.Thread, seconds: float) -> None:
        """Makes the store calls that `borrower` queues, until it ends or `seconds` pass."""
        deadline = time.monotonic() + seconds
        try:
            while borrower.is_alive() and time.monotonic() < deadline:
                with contextlib.suppress(queue.Empty):
                    self._results.put(_result_of(self._calls.get(timeout=durations.BRIEF_PAUSE)))
        finally:
            self._is_returned = True

    def _ask(self, call: Callable[[], object]) -> Any:
        self._calls.put(call)
        while not self._is_returned or not self._results.empty():
            try:
                result = self._results.get(timeout=durations.BRIEF_PAUSE)
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            return result
        raise TimeoutError("it is written in Python, and the job needs it back")


def _result_of(call: Callable[[], object]) -> object:
    try:
        return call()
    except Exception as error:
        return error
