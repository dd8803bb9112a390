"""Follows the set-up of groups, and the world that the default group opens and closes.

The hooks sit on helpers inside distributed_c10d, because callers bind its public functions by name.
"""

import contextlib
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _native as native
from .._base import durations
from .._discovery import restarts
from .._discovery.join import Endpoint, World, endpoint_of, random_id
from .._inspect.variables import note_last_frames
from .._session import logger, session
from .._session.errors import HangError
from .._torch import private
from . import exits, outside_groups, splits
from .patches import Patches, caller_of_hook, harmless
from .set_up import become_rank, note_gpu, note_made, setting_up

_world: World | None = None
# The nonce is a random id of this process. It survives disable(), or after the next enable() the
# coordinator would see two processes with one rank.
_nonce: tuple[int, int] | None = None  # The pair is a pid and its nonce.
_members: dict[str, list[int]] = {}  # This has the members of each group being made, by name.


def install(patches: Patches) -> None:
    exits.watch_child_process(patches)
    if not private.GROUPS:
        return
    patches.wrap(sys, "excepthook", _name_cure_for_restart)
    patches.wrap(*private.RENDEZVOUS, _rendezvous)
    patches.wrap(*private.MAKE_GROUP, _make_group)
    patches.wrap(*private.REGISTER_GROUP, _register)
    patches.wrap(*private.UPDATE_DEFAULT_GROUP, _update_default)
    if private.CHOSEN_GPU:
        patches.wrap(*private.CHOOSE_GPU, _choose_gpu)
    splits.install(patches)


def watch_existing() -> None:
    """Starts to watch the groups that were made before enable()."""
    default = private.DEFAULT_GROUP.get() if private.GROUPS else None
    # A loader worker may have inherited its parent's group.
    inherited = torch.utils.data.get_worker_info() is not None or (
        _nonce and _nonce[0] != os.getpid()
    )
    if not private.GROUPS or inherited:
        return
    if default is not None and _is_watchable(dist.get_backend()):
        _watch_existing_world(default)
    if session.adapter.sees_every_call:
        with harmless("enable"):
            outside_groups.watch_existing()


def _watch_existing_world(default: dist.ProcessGroup) -> None:
    with harmless("enable"):
        world = _open_world(default.rank(), default.size(), late=True)
        world.has_connected = True
        for group in list(private.ALL_GROUPS.get()):
            if outside_groups.is_outside(group):
                continue
            members = dist.get_process_group_ranks(group)
            session.adapter.watch(group, world.rank, members, is_new=False)
            splits.count_from_now(group, late=True)
            # We record the group as made, or members still inside new_group would blame this rank.
            if group is not default:
                note_made(group.group_name, members)
        # We drop the group's prefix, to use the same keys as ranks that were enabled earlier.
        store = private.DEFAULT_STORE.get()()
        world.join(store.underlying_store if isinstance(store, dist.PrefixStore) else store)


def forget() -> None:
    global _world
    if _world is not None:
        _world.cancel()
    _world = None
    splits.forget()


def _is_watchable(backend: object) -> bool:
    """Returns whether the backend has a store and a process for each rank, as we need."""
    if any(name in str(backend) for name in ("gloo", "nccl", "xccl", "undefined")):
        return True
    is_unusual = any(name in str(backend) for name in ("fake", "mpi", "thread", "xla"))
    return bool(private.RECORDER_HOOKS) and not is_unusual


def _own_world() -> World | None:
    return _world if _world is not None and _world.pid == os.getpid() else None


def _open_world(
    rank: int, size: int, *, late: bool = False, endpoint: Endpoint | None = None
) -> World:
    global _world, _nonce
    # We are still connected to other ranks only if the last init_process_group failed.
    if _own_world() is not None:
        native.close_world(False)
    forget()
    if _nonce is None or _nonce[0] != os.getpid():
        _nonce = os.getpid(), random_id()
    # An adapter that may miss groups claims a late enable(), so that no rank blames us for not
    # making one.
    late = late or not session.adapter.sees_every_call
    _world = World(rank, size, nonce=_nonce[1], late=late, endpoint=endpoint)
    return _world


def _rendezvous(
    original: Callable[..., Iterator[Any]],
    url: str,
    rank: int = -1,
    world_size: int = -1,
    **keywords: Any,
) -> Iterator[Any]:
    stores = original(url, rank, world_size, **keywords)
    # A library may call rendezvous() too, for a group that is unrelated to the default one.
    is_for_default = private.DEFAULT_GROUP.get() is None and private.is_torchs_own(caller_of_hook())
    return (
        _watch_rendezvous(stores, url, rank, world_size, keywords.get("timeout"))
        if is_for_default
        else stores
    )


def _watch_rendezvous(
    stores: Iterator[Any],
    url: str,
    rank: int,
    world_size: int,
    timeout: object,
) -> Iterator[Any]:
    become_rank()
    world, awaited, note = None, "", ""
    with harmless("init_process_group"):
        if native.is_running() and (endpoint := endpoint_of(url, rank, world_size)) is not None:
            world = _open_world(endpoint.rank, endpoint.size, endpoint=endpoint)
            awaited, note = endpoint.awaited, endpoint.host_note
    if world is not None and world.endpoint is not None:
        everyone = list(range(world.size))
        waiting = setting_up("init", awaited, everyone, timeout, host_note=note)
        with waiting, world.joining_early():
            first = [next(stores)]
        # pop() keeps this generator from holding the store alive.
        yield _for_this_round(first.pop(), world.endpoint, timeout)
    yield from stores


def _for_this_round(
    found: tuple[dist.Store, int, int], endpoint: Endpoint, timeout: object
) -> tuple[dist.Store, int, int]:
    store, rank, size = found
    own_limit = timeout.total_seconds() / 2 if isinstance(timeout, timedelta) else math.inf
    if session.settings is not None and session.settings.raises:
        # A store that has failed is left to raise in torch's own first call.
        with harmless("init_process_group"), contextlib.suppress(dist.DistError):
            limit = min(durations.NEW_ROUND, own_limit)
            store = restarts.store_of_this_round(store, endpoint, limit)
    return store, rank, size


def _name_cure_for_restart(original: Callable[..., Any], *failure: Any) -> None:
    original(*failure)
    if isinstance(failure[1], HangError) and restarts.is_unprotected():
        logger.error("watchdog: %s", restarts.CURE)


def _make_group(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    waits: list[contextlib.AbstractContextManager[None]] = []
    subgroup = outside = None
    with harmless("group set-up"):
        group = private.NewGroup.read(original, arguments, keywords)
        if not group.members and not private.is_torchs_own(caller_of_hook()):
            become_rank()
            outside = group if _is_watchable(group.backend) else None
        elif private.DEFAULT_GROUP.get() is None and _is_watchable(group.backend):
            become_rank()
            if _connect_world(group):
                waits.append(setting_up("init", "", list(range(group.size)), group.timeout))
        elif (world := _own_world()) is not None and group.members:
            subgroup = group
            if world.rank in group.members:
                waits.append(setting_up("new_group", group.name, group.members, group.timeout))
            waits.append(splits.making(group))
        if waits and group.backend != "gloo":
            note_gpu(group.device)
    if outside is not None:
        return outside_groups.make(outside, lambda: original(*arguments, **keywords))
    with contextlib.ExitStack() as stack:
        for wait in waits:
            stack.enter_context(wait)
        if subgroup is not None:
            _members[subgroup.name] = subgroup.members
            stack.callback(_members.pop, subgroup.name, None)
        made = original(*arguments, **keywords)
        if subgroup is not None:
            note_made(subgroup.name, subgroup.members)
    return made


def _connect_world(default: private.NewGroup) -> bool:
    """Connects to the other ranks' watchdogs. Returns whether the default group is watched."""
    world, rank, size = _own_world(), default.rank, default.size
    if world is None or (world.rank, world.size) != (rank, size) or world.has_connected:
        if not (native.is_running() and 0 <= rank < size):
            return False
        world = _open_world(rank, size)
    world.has_connected = True
    world.join(default.store)
    return True


def _choose_gpu(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    note_gpu(device := original(*arguments, **keywords))
    return device


def _register(original: Callable[..., Any], name: str, group: dist.ProcessGroup) -> Any:
    result = original(name, group)
    if outside_groups.is_being_made():
        return result
    if (world := _own_world()) is not None and world.has_connected:
        with harmless("group set-up"):
            is_default = private.DEFAULT_GROUP.get() is None
            members = range(world.size) if is_default else _members.get(name)
            members = members or private.members_of(group)
            session.adapter.watch(group, world.rank, members, is_new=True)
            splits.count_from_now(group, late=False)
            # Gloo no longer blocks the store, so we finish connecting before the first collective.
            if is_default:
                world.wait_for_join()
    return result


def _update_default(original: Callable[..., Any], group: dist.ProcessGroup | None) -> Any:
    global _nonce
    if group is None and _own_world() is not None:
        with harmless("destroy_process_group"):
            note_last_frames(traceback.walk_stack(caller_of_hook()))
            session.adapter.forget_world()
            forget()
            native.close_world(True)
    _nonce = None if group is None else _nonce
    return original(group)
