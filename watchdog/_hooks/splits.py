"""Times the splits of an NCCL communicator. Each needs every rank of the parent group.

NCCL matches the ranks' splits by their order alone, so we name each by its number.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from .. import _native as native
from .._torch import private
from .patches import Patches, harmless
from .set_up import note_made, setting_up

# This counts each parent group's splits, by its name. A group whose count is unknown is left out.
_counts: dict[str, int] = {}
# This holds the new_group call that a thread is in, and the waits that end with that call.
_making = threading.local()


def install(patches: Patches) -> None:
    if private.SPLITS:
        patches.wrap(*private.SPLIT_GROUP, _split_group)
        patches.wrap(*private.SPLIT_SOURCE, _split_source)


def count_from_now(group: dist.ProcessGroup, *, late: bool) -> None:
    if not private.SPLITS or (backend := private.nccl_backend_of(group)) is None:
        return
    if (count := private.splits_made(backend)) is not None:
        _counts[group.group_name] = count
    elif not late or private.GROUP_COUNT.get() <= len(private.ALL_GROUPS.get()) == 1:
        _counts[group.group_name] = 0
    else:
        native.lose_split_count()


def forget() -> None:
    _counts.clear()


@contextlib.contextmanager
def making(group: private.NewGroup) -> Iterator[None]:
    """Wraps new_group, inside which torch decides whether to split the default group."""
    with contextlib.ExitStack() as waits:
        _making.call = group, waits
        try:
            yield
        finally:
            _making.call = None


def _split_source(
    original: Callable[..., Any], parent: dist.ProcessGroup, /, *rest: Any, **named: Any
) -> Any:
    source = original(parent, *rest, **named)
    if source and (call := getattr(_making, "call", None)) is not None:
        group, waits = call
        # Before torch 2.15, non-members split even if the new group uses another backend than NCCL.
        if parent.rank() not in group.members or any(
            name in group.backend for name in ("nccl", "undefined")
        ):
            waits.enter_context(_splitting(parent, group.timeout))
    return source


def _split_group(
    original: Callable[..., Any], parent: dist.ProcessGroup, /, *rest: Any, **named: Any
) -> Any:
    with _splitting(parent, named.get("timeout")):
        return original(parent, *rest, **named)


@contextlib.contextmanager
def _splitting(parent: dist.ProcessGroup, timeout: object) -> Iterator[None]:
    name, members = "", []
    with harmless("group set-up"):
        if parent in private.ALL_GROUPS.get() and parent.group_name in _counts:
            name = f"split {_counts[parent.group_name] + 1} of group {parent.group_name}"
            members = sorted(dist.get_process_group_ranks(parent))
    if not members:
        yield
        return
    with setting_up("split", name, members, timeout):
        yield
        _counts[parent.group_name] += 1
        note_made(name, members)
