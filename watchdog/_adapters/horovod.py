"""Watches Horovod's calls from PyTorch, by declaring each process set as a Communicator.

The hooks sit on its extension module, because callers bind its public functions by name.
"""

import contextlib
import functools
import http.client
import importlib.util
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import quote

from .. import _native as native
from .._base import durations
from .._hooks.patches import Patches, harmless
from .._session.errors import HangError, also_of_class
from .communicator import Call, Communicator

_EXTENSION = "horovod.torch.mpi_lib_v2"
_OPS_MODULE = "horovod.torch.mpi_ops"
# For each of Horovod's functions: our op, and the positions of its name and process set arguments.
_FUNCTIONS = {
    "allreduce": ("all_reduce", 3, -1),
    "allgather": ("all_gather", 2, -1),
    "broadcast": ("broadcast", 3, -1),
    "alltoall": ("all_to_all", 4, -1),
    "reducescatter": ("reduce_scatter", 2, 4),
}
_STARTS_A_CALL = re.compile(rf"horovod_torch_(grouped_)?({'|'.join(_FUNCTIONS)})_async_\w+")
# Horovod names an unnamed call by its handle. We take the handle modulo this number, because the
# core keeps every name that it sees.
_UNNAMED = 256
# These words in Horovod's error mean that a peer is gone. Its other errors name their own cause.
_PEER_IS_GONE = re.compile(r"shut down|gloo|Connection|Timed out", re.IGNORECASE)


class _ProcessSet:
    def __init__(self, number: int, ranks: list[int], own: int) -> None:
        self.is_aborted = threading.Event()
        self.communicator = Communicator(
            f"horovod set {number}" if number else "horovod",
            ranks.index(own),
            len(ranks),
            store=_Rendezvous(),
            by_name=True,
            abort=self.is_aborted.set,
        )


_sets: dict[int, _ProcessSet] = {}
_calls: dict[int, tuple[Call, _ProcessSet]] = {}  # The key is Horovod's handle.
_has_seen_a_call = False


def install(patches: Patches) -> None:
    if "horovod" in sys.modules or importlib.util.find_spec("horovod") is not None:
        import wrapt

        wanted = [True]
        patches.on_undo(wanted.clear)
        wrapt.register_post_import_hook(
            lambda module: _patch(patches, module) if wanted else None, _EXTENSION
        )


def _patch(patches: Patches, extension: ModuleType) -> None:
    with harmless("Horovod"):
        basics = sys.modules["horovod.common.basics"].HorovodBasics
        for name in ("init", "_add_process_set_impl", "_remove_process_set_impl"):
            patches.after(basics, name, _declare_sets)
        patches.before(basics, "shutdown", _shut_down)
        for name in dir(extension):
            if match := _STARTS_A_CALL.fullmatch(name):
                hook = functools.partial(_start, match[1] or "", *_FUNCTIONS[match[2]])
                patches.wrap(extension, name, hook)
        patches.wrap(extension, "horovod_torch_barrier", _barrier)
        patches.wrap(extension, "horovod_torch_join", _join)
        patches.wrap(
            extension,
            "horovod_torch_wait_and_clear",
            functools.partial(_wait, extension.horovod_torch_poll),
        )
        ops = sys.modules[_OPS_MODULE]
        patches.replace(ops.HorovodInternalError, "__new__", lambda _: _new_error)
        patches.on_undo(_calls.clear)
        if hasattr(ops, "_basics") and ops._basics.is_initialized():
            _declare_sets(ops._basics)


def _declare_sets(basics: Any) -> None:
    own = basics.rank()
    sets = {
        number: sorted(ranks) for number, ranks in basics._get_process_set_ids_and_ranks().items()
    }
    for number in _sets.keys() - sets.keys():
        _sets.pop(number).communicator.close()
    for number in sorted(sets.keys() - _sets.keys()):
        if own in sets[number]:
            _sets[number] = _ProcessSet(number, sets[number], own)


def _shut_down(_basics: object) -> None:
    global _has_seen_a_call
    # Shutting down fails the other ranks' calls, so they must first hear that this rank exits.
    if not threading.main_thread().is_alive():  # Horovod's exit hook runs before ours.
        native.note_exiting()
    while _sets:
        _sets.popitem()[1].communicator.close()
    _calls.clear()
    _has_seen_a_call = False


def _note(handle: int, number: int, op: str, name: str | None) -> int:
    global _has_seen_a_call
    if not _has_seen_a_call:
        _has_seen_a_call = True
        # A first handle above 1 means that we have missed calls from before enable().
        for each in _sets.values() if handle > 1 else ():
            each.communicator._lose_count()
    if (process_set := _sets.get(number)) is not None:
        # We pass no size: Horovod compares sizes itself, and the job may survive its error.
        _calls[handle] = process_set.communicator.call(op, name=name), process_set
    return handle


def _start(
    prefix: str, op: str, name_at: int, set_at: int, original: Callable[..., int], *arguments: Any
) -> int:
    handle = original(*arguments)
    name = os.fsdecode(arguments[name_at]) or f"noname.{handle % _UNNAMED}"
    return _note(handle, arguments[set_at], op, prefix + name)


def _barrier(original: Callable[..., int], number: int) -> int:
    return _note(original(number), number, "barrier", None)


def _join(original: Callable[..., int], *arguments: Any) -> int:
    return _note(original(*arguments), 0, "join", None)


def _wait(has_ended: Callable[[int], int], original: Callable[[int], None], handle: int) -> None:
    if (known := _calls.pop(handle, None)) is None:
        return original(handle)
    call, process_set = known
    with call:
        # We poll here, because Horovod's own wait cannot be interrupted.
        while not has_ended(handle):
            if process_set.is_aborted.is_set():
                raise RuntimeError("the watchdog has given this call up")
            time.sleep(0)
        try:
            original(handle)
        except Exception as error:
            if not _PEER_IS_GONE.search(str(error)):
                call.done()
            raise


def _new_error(own_class: type[RuntimeError], *arguments: object) -> RuntimeError:
    """Replaces HorovodInternalError.__new__. Where Horovod wraps a HangError, the result has both
    classes, because elastic jobs catch Horovod's."""
    if arguments and isinstance(arguments[0], HangError):
        return also_of_class(arguments[0], own_class)
    return RuntimeError.__new__(own_class, *arguments)


class _Rendezvous:
    """Uses horovodrun's HTTP key-value server as a store. Its `add` is not atomic."""

    only_leader = 0

    def __init__(self) -> None:
        self.host = os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR", "")
        self.port = int(os.environ.get("HOROVOD_GLOO_RENDEZVOUS_PORT", "0"))

    def add(self, key: str, amount: int, /) -> int:
        total = int(self.get(key) or 0) + amount
        if amount:
            self.set(key, str(total))
        return total

    def get(self, key: str, /) -> bytes:
        return self._ask("GET", key, None)

    def set(self, key: str, value: str, /) -> None:
        self._ask("PUT", key, value)

    def _ask(self, method: str, key: str, body: str | None) -> bytes:
        if not self.host:
            raise RuntimeError("under MPI Horovod has none; `horovodrun --gloo` has")
        server = http.client.HTTPConnection(self.host, self.port, timeout=durations.STORE_REQUEST)
        with contextlib.closing(server):
            server.request(method, f"/collective_watchdog/{quote(key, safe='')}", body)
            return server.getresponse().read()
