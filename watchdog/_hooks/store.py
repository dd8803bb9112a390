"""Times the main thread's waits for keys in a store."""

from __future__ import annotations

from torch.distributed import Store

from .. import _state
from .patches import Patches


def install(patches: Patches) -> None:
    for name in vars(Store).keys() & {"get", "multi_get", "wait", "barrier"}:
        patches.replace(Store, name, _state.native.wrap_store_wait)
