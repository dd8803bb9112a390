"""Puts back what a block sets on its modules beside their tensors' values.

Each rank leaves a skipped block at another line, so the ranks would otherwise differ in these.
"""

import torch

from .._torch import private
from .parts import Parts


class Modes:
    def __init__(self, parts: Parts, parameters: list[torch.Tensor]) -> None:
        self._parts, self._parameters = parts, parameters
        self._requires_grad = [each.requires_grad for each in parameters]
        self._with_buffers = [
            (vars(module), vars(module).copy(), buffers, dict(buffers))
            for module, buffers in parts.buffers
        ]

    def why_beyond_restoring(self) -> str:
        """A module's set-up cannot be undone, and would keep what the skipped batch has left."""
        known = {id(module) for module, _ in self._parts.buffers}
        for module in self._parts.modules:
            if id(module) not in known and (names := private.buffer_names(module)):
                return (
                    f"the block has given {type(module).__name__} its first buffer, {names[0]!r}. "
                    "Register that beforehand, with None as its value"
                )
        return ""

    def restore(self) -> None:
        """Must run while the modules still have the buffers that the block gave them."""
        for attributes, saved, buffers, before in self._with_buffers:
            now = dict(buffers)
            # A cache that has grown, such as a rotary embedding's, has its length in an attribute.
            if any(now.get(name) is not before.get(name) for name in now | before):
                attributes.update(saved)
        for module, training in zip(self._parts.modules, self._parts.modes, strict=True):
            if training is not None and module.training != training:
                module.training = training
        for parameter, requires_grad in zip(self._parameters, self._requires_grad, strict=True):
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
