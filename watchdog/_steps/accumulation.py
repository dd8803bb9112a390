"""Follows gradients that add up over several blocks, so that a skip drops only its own block's."""

import weakref

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._torch import private
from .parts import Parts, key_of, parameters_of


class Accumulation:
    def __init__(self) -> None:
        # These optimizers have run since the last block began, so their gradients are used up.
        self._spent: set[int] = set()
        # A skip has left these models with gradients that DDP has yet to reduce.
        self._unreduced: list[weakref.ref[DistributedDataParallel]] = []

    def begin(self, parts: Parts) -> list[Optimizer]:
        """Returns the optimizers whose gradients must outlive a skip of this block."""
        accumulating = [each for each in parts.optimizers if key_of(each) not in self._spent]
        self._spent.difference_update(map(key_of, parts.optimizers))
        # A reset makes DDP forget which parameters were used, so it would not reduce them all.
        for model in parts.replicated if accumulating else ():
            if model.find_unused_parameters and not private.has_synced(model):
                return []
        return accumulating

    def skip(self, parts: Parts, accumulating: list[Optimizer], keeps_gradients: bool) -> None:
        self._spent.update(map(key_of, parts.optimizers))
        self._spent.difference_update(map(key_of, accumulating))
        unreduced = (each for each in parts.replicated if not private.has_synced(each))
        self._unreduced = list(map(weakref.ref, unreduced)) if keeps_gradients else []

    def before_optimizer(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        self._spent.add(key_of(optimizer))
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
