"""Follows the set-up of groups, and the world that the default group opens and closes.

The hooks sit on helpers inside distributed_c10d, because callers bind its public functions by name.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from .. import _state
from .._errors import HangError, error_from
from .._join import Endpoint, World, endpoint_of, launcher_note
from . import exits
from .patches import Patches, harmless

_world: World | None = None
# A rank that enables again must be known as the same rank, or it would look like a twin.
_nonce: tuple[int, int] | None = None  # pid and nonce


def install(patches: Patches, restart: Callable[[], None]) -> None:
    def prepare() -> None:
        with harmless("init_process_group"):
            restart()
            exits.watch_child_process(patches)

    exits.watch_child_process(patches)
    patches.wrap(c10d, "rendezvous", functools.partial(_rendezvous, prepare))
    patches.wrap(c10d, "_new_process_group_helper", functools.partial(_make_group, prepare))
    patches.wrap(c10d, "_register_process_group", _register)
    patches.wrap(c10d, "_update_default_pg", _update_default)
    patches.wrap(ProcessGroup, "split_group", _split)


def watch_existing() -> None:
    """For enable() after init_process_group."""
    default = c10d._world.default_pg
    # A loader worker may have inherited its parent's group.
    inherited = torch.utils.data.get_worker_info() is not None or (
        _nonce and _nonce[0] != os.getpid()
    )
    if default is None or inherited or not _is_watchable(c10d.get_backend()):
        return
    with harmless("enable"):
        world = _open_world(default.rank(), default.size(), late=True)
        world.has_connected = True
        for group in list(c10d._world.pg_map):
            _state.native.watch_group(group, world.rank, group is default)
        # Without the group's prefix, as a rank that was enabled before init_process_group has it.
        store = c10d._get_default_store()
        world.join(store.underlying_store if isinstance(store, PrefixStore) else store)


def forget() -> None:
    global _world
    if _world is not None:
        _world.cancel()
    _world = None


def _is_watchable(backend: object) -> bool:
    return any(name in str(backend) for name in ("gloo", "nccl", "undefined"))


def _own_world() -> World | None:
    return _world if _world is not None and _world.pid == os.getpid() else None


def _open_world(
    rank: int, size: int, *, late: bool = False, endpoint: Endpoint | None = None
) -> World:
    global _world, _nonce
    if _own_world() is not None:  # The last attempt to initialise failed.
        _state.native.close_world(False)
    forget()
    if _nonce is None or _nonce[0] != os.getpid():
        _nonce = os.getpid(), int.from_bytes(os.urandom(8), "little") | 1
    _world = World(rank, size, _nonce[1], late=late, endpoint=endpoint)
    return _world


@contextlib.contextmanager
def _setting_up(
    kind: str, name: str, size_or_members: int | list[int], timeout: object
) -> Iterator[None]:
    """A wait for other ranks. Torch's error for it becomes ours if there is a verdict."""
    members = list(range(size_or_members)) if isinstance(size_or_members, int) else size_or_members
    region, began = 0, time.monotonic()
    with harmless("group set-up"):
        note = launcher_note() if kind == "init" else ""
        region = _state.native.enter(kind, math.inf, os.fsencode(name), os.fsencode(note), members)
    try:
        yield
    except HangError:
        raise
    except Exception as error:
        limit = timeout.total_seconds() if isinstance(timeout, timedelta) else math.inf
        timed_out = time.monotonic() - began >= 0.9 * limit
        text = str(error).partition("\n")[0].encode(errors="replace")
        if region and (report := _state.native.explain_error(region, text, timed_out)) is not None:
            raise error_from(report) from error
        raise
    finally:
        _state.native.leave(region)


def _rendezvous(
    prepare: Callable[[], None],
    original: Callable[..., Iterator[Any]],
    url: str,
    rank: int = -1,
    world_size: int = -1,
    **keywords: Any,
) -> Iterator[Any]:
    stores = original(url, rank, world_size, **keywords)
    if c10d._world.default_pg is not None:  # For a group outside the default world.
        yield from stores
        return
    prepare()
    world = None
    with harmless("init_process_group"):
        if _state.is_running() and (endpoint := endpoint_of(url, rank, world_size)) is not None:
            world = _open_world(endpoint.rank, endpoint.size, endpoint=endpoint)
    if world is not None and world.endpoint is not None:
        waiting = _setting_up("init", world.endpoint.awaited, world.size, keywords.get("timeout"))
        with waiting, world.joining_early():
            first = [next(stores)]
        yield first.pop()  # This frame must not keep the store alive.
    yield from stores


def _make_group(
    prepare: Callable[[], None], original: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    waiting: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    world, members, name = None, [], ""
    with harmless("group set-up"):
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        members, name = list(given["global_ranks_in_group"]), str(given["group_name"])
        rank, size, timeout = given["group_rank"], given["group_size"], given.get("timeout")
        if c10d._world.default_pg is None and _is_watchable(given["backend"]):
            prepare()
            world = _own_world()
            if world is None or (world.rank, world.size) != (rank, size) or world.has_connected:
                world = (
                    _open_world(rank, size) if _state.is_running() and 0 <= rank < size else None
                )
            if world is not None:
                world.has_connected = True
                world.join(given["store"])
                waiting = _setting_up("init", "", size, timeout)
        elif (world := _own_world()) is not None and world.rank in members:
            waiting = _setting_up("new_group", name, members, timeout)
    with waiting:
        made = original(*arguments, **keywords)
        if world is not None and members:
            _note_made(name, members)
    return made


def _split(
    original: Callable[..., Any], parent: ProcessGroup, /, *arguments: Any, **keywords: Any
) -> Any:
    """NCCL needs every rank of the parent for this, whichever part it ends up in."""
    name, members = "", []
    with harmless("group set-up"):
        backends = [parent._get_backend(device) for device in parent._device_types]
        counts = [each.comm_split_count() for each in backends if hasattr(each, "comm_split_count")]
        if counts and _own_world() is not None:
            name = f"split {counts[0] + 1} of group {parent.group_name}"
            members = sorted(c10d._world.pg_group_ranks.get(parent, ()))
    if not members:
        return original(parent, *arguments, **keywords)
    with _setting_up("new_group", name, members, keywords.get("timeout")):
        made = original(parent, *arguments, **keywords)
        _note_made(name, members)
    return made


def _note_made(name: str, members: list[int]) -> None:
    with harmless("group set-up"):
        _state.native.note_group_made(os.fsencode(name), members)


def _register(original: Callable[..., Any], name: str, group: ProcessGroup) -> Any:
    result = original(name, group)
    if (world := _own_world()) is not None and world.has_connected:
        with harmless("group set-up"):
            is_default = c10d._world.default_pg is None
            _state.native.watch_group(group, world.rank, is_default)
            if is_default:  # Gloo has let go of the store, and the first call may be the bad one.
                world.wait_for_join()
    return result


def _update_default(original: Callable[..., Any], group: ProcessGroup | None) -> Any:
    global _nonce
    if group is None and _own_world() is not None:
        with harmless("destroy_process_group"):
            forget()
            _state.native.close_world(True)
    _nonce = None if group is None else _nonce
    return original(group)
