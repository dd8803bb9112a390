"""Follows gradients that add up over several blocks, so that a skip drops only its own block's."""

import weakref

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import _native as native
from .._torch import private
from .parts import Parts, key_of, parameters_of


class _Use:
    """Watches one gradient that an optimizer has used, since zero_grad() treats them all alike."""

    def __init__(self, optimizer: Optimizer, parameter: torch.Tensor, grad: torch.Tensor) -> None:
        self.optimizer = weakref.ref(optimizer)
        self._parameter, self._grad = weakref.ref(parameter), weakref.ref(grad)
        self._version = private.version_of_gradient(grad)
        self.phase = native.backward_phase()

    def is_latest(self) -> bool:
        """Returns whether the gradients hold nothing that the optimizer's next run needs."""
        parameter, grad = self._parameter(), self._grad()
        if parameter is None or grad is None or parameter.grad is not grad:
            return False
        is_untouched = private.version_of_gradient(grad) == self._version
        return is_untouched or native.backward_phase() == self.phase


class Accumulation:
    def __init__(self) -> None:
        self._uses: dict[int, _Use] = {}  # This has each optimizer's last run, by its key.
        # A skip has left these models with gradients that DDP has yet to reduce.
        self._unreduced: list[weakref.ref[DistributedDataParallel]] = []

    def begin(self, parts: Parts, found: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns those of the `found` parameters whose gradient must outlive a skip."""
        used: set[int] = set()
        for key, use in list(self._uses.items()):
            if (optimizer := use.optimizer()) is None:
                self._uses.pop(key, None)
            elif found and use.is_latest():
                used.update(map(id, parameters_of(optimizer)))
        self._forget(parts)
        return list({id(each): each for each in found if id(each) not in used}.values())

    def _forget(self, parts: Parts) -> None:
        for optimizer in parts.optimizers:
            self._uses.pop(key_of(optimizer), None)

    def finish(self, parts: Parts) -> None:
        """A GAN's second backward pass adds to the first optimizer's gradients, in the same block.
        That is a by-product, and begins no new sum."""
        for optimizer in parts.optimizers:
            if use := self._uses.get(key_of(optimizer)):
                use.phase = native.backward_phase()

    def after_optimizer(self, optimizer: Optimizer) -> None:
        """Notes that the gradients are used up, which they also are if a GradScaler drops them."""
        for group in optimizer.param_groups:
            for each in group["params"]:
                if (grad := each.grad) is not None:
                    self._uses[key_of(optimizer)] = _Use(optimizer, each, grad)
                    return

    def skip(self, parts: Parts, keeps_gradients: bool) -> None:
        self._forget(parts)
        unreduced = (each for each in parts.replicated if not private.has_synced(each))
        self._unreduced = list(map(weakref.ref, unreduced)) if keeps_gradients else []

    def before_optimizer(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        if not self._unreduced or has_closure:
            return
        models = [model for each in self._unreduced if (model := each()) is not None]
        own = {id(each) for each in parameters_of(optimizer) if each.grad is not None}
        for model in models:
            if not private.has_synced(model) and not own.isdisjoint(map(id, model.parameters())):
                raise RuntimeError(
                    "watchdog: the block that would have reduced these gradients was skipped, so "
                    "they differ between the ranks. Skip optimizer.step() too, or call zero_grad()"
                )
        self._unreduced = []


accumulation = Accumulation()
