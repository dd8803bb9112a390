"""Times each fetch from a DataLoader."""

from __future__ import annotations

from .. import _state
from .. import _torch_private as private
from .patches import Patches


def install(patches: Patches) -> None:
    if private.LOADERS:
        patches.replace(*private.NEXT_BATCH, _state.native.wrap_fetch)
