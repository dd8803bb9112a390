"""Watches groups whose members are not ranks of one default group. Each is a world of its own.

Libraries make them with torch's own helper, as RL trainers do to reach an inference engine, or put
them together by hand, as torchft and vLLM do.
"""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from .. import _native as native
from .._discovery.join import Outside, World
from .._session import session
from .._torch import private
from .patches import Patches, caller_of_hook, harmless
from .set_up import become_rank, setting_up


@dataclass
class _Known:
    """Holds what a later enable() needs to know about a group."""

    outside: Outside
    is_hand_made: bool
    pid: int = field(default_factory=os.getpid)
    world: World | None = None


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, _Known] = weakref.WeakKeyDictionary()
_making = threading.local()


def install(patches: Patches) -> None:
    if private.GROUPS and private.HAND_MADE_GROUPS:
        patches.wrap(*private.REGISTER_BACKEND, _register_backend)


def all_groups() -> list[dist.ProcessGroup]:
    return list(_groups)


def is_being_made() -> bool:
    return getattr(_making, "is_on", False)


def is_outside(group: dist.ProcessGroup) -> bool:
    """Returns whether a registered group is outside the default world, and so has no global
    ranks."""
    if group is private.DEFAULT_GROUP.get():
        return False
    options = [getattr(each, "options", None) for each in private.backends_of(group)]
    return group in _groups or all(
        getattr(each, "global_ranks_in_group", None) == [] for each in options
    )


def watch_existing() -> None:
    for group in filter(is_outside, list(private.ALL_GROUPS.get())):
        name = _name_of(group.group_desc, group.group_name)
        _groups.setdefault(group, _Known(Outside(name), is_hand_made=False))
    for group, known in list(_groups.items()):
        if known.pid == os.getpid() and (known.is_hand_made or group in private.ALL_GROUPS.get()):
            known.world = None
            _watch(group, known, late=True)


def make(wanted: private.NewGroup, original: Callable[[], Any]) -> Any:
    """Makes a group outside the default one. The watchdogs connect first, so that a missing member
    can be named."""
    known = _Known(Outside(_name_of(wanted.description, wanted.name)), is_hand_made=False)
    with harmless("group set-up"):
        can_watch = native.is_running() and session.adapter.sees_every_call
        if can_watch and 0 <= wanted.rank < wanted.size:
            known.world = World(wanted.rank, wanted.size, known.outside)
            # Torch gives the group this prefix, so a rank that enables later finds the same keys.
            known.world.join(dist.PrefixStore(f"{wanted.name}/", wanted.store))
    world, is_watched = known.world, False
    _making.is_on = True
    try:
        if world is None:
            return original()
        with setting_up("init", "", list(range(wanted.size)), wanted.timeout, world.id):
            made = original()
        with harmless("group set-up"):
            if isinstance(made[0], dist.ProcessGroup):
                _groups[made[0]] = known
                is_watched = _watch(made[0], known, late=False)
                world.wait_for_join()
        return made
    finally:
        _making.is_on = False
        if world is not None and not is_watched:
            world.cancel()
            native.leave_world(world.id)


def _register_backend(
    original: Callable[..., Any], group: dist.ProcessGroup, /, *rest: Any, **named: Any
) -> Any:
    result = original(group, *rest, **named)
    caller = caller_of_hook()
    # A subclass of ProcessGroup makes its calls in Python, where we do not see them.
    if not private.is_c10d(caller) and type(group) is dist.ProcessGroup:
        become_rank()
        with harmless("group set-up"):
            library = str(caller.f_globals.get("__name__")).partition(".")[0]
            name = _name_of(group.group_desc, "unnamed" if library[0] in "_<" else library)
            if group not in private.ALL_GROUPS.get() and native.is_running():
                known = _groups.setdefault(group, _Known(Outside(name), is_hand_made=True))
                _watch(group, known, late=False)
    return result


def _watch(group: dist.ProcessGroup, known: _Known, *, late: bool) -> bool:
    """Watches the group's backends, again after each new one. Returns whether any is watched."""
    outside, store = known.outside, group.get_group_store()
    if store is None or not 0 <= group.rank() < group.size():
        return False
    name = outside.name.encode(errors="replace")
    if not native.watch_outside_group(group, outside.id, name, known.is_hand_made, late):
        return False
    if known.world is None:
        if known.is_hand_made:  # Groups may share a store, but each Gloo backend has its own.
            store = native.gloo_store_of(group) or store
        known.world = World(group.rank(), group.size(), outside, late=late)
        known.world.join(store)
    return True


def _name_of(description: str | None, otherwise: str) -> str:
    name = description if description not in (None, "", "undefined") else otherwise
    return name if name not in (None, "", "default") else "unnamed"
