"""Watches destroy_process_group, which can wait for other ranks."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from .. import _state
from .._errors import error_from
from . import exits
from .patches import Patches, harmless


def install(patches: Patches) -> None:
    patches.wrap(ProcessGroup, "shutdown", _shut_down)


def _shut_down(original: Callable[..., Any], group: ProcessGroup) -> Any:
    regions: list[int] | None = []
    with harmless("destroy_process_group"):
        # destroy_process_group() shuts every group down in turn, with the default one in `pg`.
        caller = sys._getframe(2)
        whole_world = (
            caller.f_globals is vars(c10d) and caller.f_locals.get("pg") is c10d._world.default_pg
        )
        del caller
        # As in `finally: destroy_process_group()`, where the error matters more than the call.
        if whole_world and (error := exits.exception_in_flight()) is not None:
            exits.note_crash(error)
        regions = _state.native.begin_shutdown(group, whole_world)
    if regions is None:
        return None
    try:
        if regions and _state.native.is_draining(group):
            while _state.native.is_draining(group):
                time.sleep(0.002)
            if (report := _state.native.take_failure(group)) is not None:
                raise error_from(report)
        return original(group)
    finally:
        for region in regions:
            _state.native.leave(region)
