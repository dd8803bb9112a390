"""Times each fetch from a DataLoader, and counts batches, backward passes and optimizer steps."""

from __future__ import annotations

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _state
from .. import _torch_private as private
from .patches import Patches


def install(patches: Patches) -> None:
    if private.LOADERS:
        patches.replace(*private.NEXT_BATCH, _state.native.wrap_fetch)
    if private.BACKWARD:
        patches.replace(*private.RUN_BACKWARD, _state.native.wrap_backward)
    patches.on_undo(register_optimizer_step_post_hook(_count_step).remove)


def _count_step(*_: object) -> None:
    if not is_dynamo_compiling():  # A native call would break the graph.
        _state.native.note_step()
