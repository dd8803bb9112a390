"""Sorts the objects that a step is given, and refuses those that a skip could not put back."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import _native as native
from .._hooks import models
from .._session import session
from .._torch import private

IN_BACKWARD = "an optimizer runs inside backward, before the ranks can know that the step is good"


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"watchdog.step() cannot make this step safe: {reason}")


def key_of(optimizer: Optimizer) -> int:
    """Identifies an optimizer and the wrappers that trainers put around it, by what they share."""
    return id(optimizer.param_groups)


def parameters_of(optimizer: Optimizer) -> list[Parameter]:
    return [each for group in optimizer.param_groups for each in group["params"]]


@functools.lru_cache(maxsize=16)
def _kinds_that(
    is_wanted: Callable[[type[Module]], bool], kinds: frozenset[type[Module]]
) -> frozenset[type[Module]]:
    return frozenset(filter(is_wanted, kinds))


class Parts:
    """Lists the modules, parameters, buffers and optimizers that a skipped step must put back.

    The lists are made anew for each step, because a model may change between any two.
    """

    def __init__(self, given: Iterable[object]) -> None:
        self.roots: list[Module] = []
        self.optimizers: list[Optimizer] = []
        self.others: list[Any] = []
        self.trained: list[torch.Tensor] = []
        self._sort(given)
        if not self.roots or not self.optimizers:
            raise TypeError("a step needs at least one torch.nn.Module and one torch Optimizer")
        # A module may be listed twice. `untrained` has the parameters that no optimizer has.
        self.modules, self.modes, self.buffers, self.untrained, among = native.walk_modules(
            self.roots, self.trained, DistributedDataParallel, private.MODULE_ATTRIBUTES
        )
        self.replicated = models.replicating(self.modules, among)
        self._kinds = frozenset(map(type, self.modules))

    def modules_that(self, is_wanted: Callable[[type[Module]], bool]) -> list[Module]:
        """Selects by class, because a model has few classes, and mostly none that is wanted."""
        kinds = _kinds_that(is_wanted, self._kinds)
        return [each for each in self.modules if type(each) in kinds] if kinds else []

    def _sort(self, given: Iterable[object]) -> None:
        for part in given:
            if isinstance(part, Module):
                self.roots.append(part)
            elif isinstance(part, Optimizer):
                self.optimizers.append(part)
                for group in part.param_groups:
                    self.trained += group["params"]
            elif isinstance(part, list | tuple):
                self._sort(part)
            elif part is None or isinstance(part, torch.amp.GradScaler):
                continue  # A scaler is found as it is used.
            elif hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
                self.others.append(part)
            else:
                raise TypeError(f"a step takes objects that have a state_dict, not {type(part)}")

    def refuse_unsafe_use(self) -> None:
        """Makes the checks that are cheap enough for every step."""
        if threading.current_thread() is not threading.main_thread():
            raise refusal("it is not on the main thread, the only one that can be interrupted")
        for model in self.replicated:
            if reason := _why_unsafe(model):
                raise refusal(reason)

    def refuse_unsafe_parts(self) -> None:
        """Makes the checks whose result does not change from step to step."""
        if any(map(private.is_fsdp1, self.modules)):
            raise refusal("FullyShardedDataParallel cannot be reset in mid-step. Use fully_shard")
        if any(map(private.is_sharded, self.modules)) and not private.can_reset_fsdp():
            raise refusal("this torch's fully_shard has no reset_iter_state()")
        if any(map(private.steps_in_backward, self.trained)):
            raise refusal(IN_BACKWARD)
        for group in private.ALL_GROUPS.get():
            if kinds := _unwatched_backends(group):
                raise refusal(f"the watchdog cannot replace a failed {kinds[0]}")


def refuse_unsafe_watchdog() -> None:
    if not session.adapter.sees_every_call:
        raise refusal("the basic adapter can neither free a waiting rank nor repair a group")
    if missing := private.STEPS.missing + private.GROUPS.missing:
        raise refusal(f"this torch lacks {missing[0]}")


def _why_unsafe(model: DistributedDataParallel) -> str:
    if option := private.option_that_outlives_a_step(model):
        return f"DistributedDataParallel cannot be reset in mid-step with {option}"
    for hook, state in private.communication_hooks(model):
        if private.hook_runs_optimizer(hook):
            return IN_BACKWARD
        if state is not None and not isinstance(state, dist.ProcessGroup):
            return f"DDP's communication hook keeps a {type(state).__name__}, which a fault spoils"
    return ""


def _unwatched_backends(group: dist.ProcessGroup) -> list[str]:
    if not (backends := private.backends_of(group)):
        return [type(group).__name__]
    unwatched = private.backends_of(group, but_for=native.watched_devices(group))
    return [type(each).__name__ for each in unwatched] + [
        f"{type(each).__name__} that has enable_reconfigure"
        for each in backends
        if private.is_reconfigurable(each)
    ]
