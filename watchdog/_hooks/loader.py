"""Times each fetch from a DataLoader."""

from __future__ import annotations

from torch.utils.data.dataloader import _BaseDataLoaderIter

from .. import _state
from .patches import Patches


def install(patches: Patches) -> None:
    patches.replace(_BaseDataLoaderIter, "__next__", _state.native.wrap_fetch)
