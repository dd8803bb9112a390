"""Keeps what a step may change before the ranks have agreed on it, and puts that back."""

import copy
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._torch import private
from .accumulation import accumulation
from .aliases import Aliases
from .modes import Modes
from .parts import Parts, parameters_of

_IMMUTABLE = frozenset((bool, int, float, str, tuple, type(None)))


class _Entries:
    """Copies a mapping's values. A tensor is put back in place, since others may refer to it."""

    def __init__(self, owner: MutableMapping[str, Any], values: dict[str, Any]) -> None:
        self._owner, self._values, self._copies = owner, values, values
        self._names = tuple(owner.keys())
        if not _IMMUTABLE.issuperset(map(type, values.values())):
            with torch.no_grad():
                self._copies = {name: _copy_of(each) for name, each in values.items()}

    def restore(self) -> None:
        for name in set(self._owner.keys()).difference(self._names):
            del self._owner[name]
        for name, value in self._values.items():
            saved = self._copies[name]
            self._owner[name] = _put_back(value, saved) if torch.is_tensor(value) else saved


def _copy_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _copy_of_state(value: Any) -> Any:
    """Copies what a module has as its extra state. A deep copy refuses a tensor with a graph."""
    if type(value) is dict:
        return {name: _copy_of_state(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_of_state, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _put_back(tensor: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    if tensor.shape != saved.shape or tensor.layout != torch.strided or tensor.is_inference():
        return saved
    # An expanded tensor cannot be written to, and so cannot have changed.
    is_expanded = any(
        at == 0 and n > 1 for at, n in zip(tensor.stride(), tensor.shape, strict=True)
    )
    return tensor if is_expanded else tensor.copy_(saved)


class _Weights:
    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._weights = [(each, each.clone()) for each in parameters]

    def restore(self) -> None:
        for parameter, saved in self._weights:
            parameter.copy_(saved)


class _State:
    """Copies an optimizer's state, which has a dict for each parameter, and may have counters."""

    def __init__(self, state: MutableMapping[Any, Any]) -> None:
        self._state = state
        self._dicts = {key: _State(own) for key, own in state.items() if isinstance(own, dict)}
        others = {key: own for key, own in state.items() if key not in self._dicts}
        self._others = _Entries(state, others)

    def restore(self) -> MutableMapping[Any, Any]:
        self._state.clear()
        self._others.restore()
        self._state.update({key: each.restore() for key, each in self._dicts.items()})
        return self._state


class Saved:
    """`accumulating` has the parameters whose gradients are from before, and must stay."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._random = torch.default_generator.clone_state(), _random_state_of_gpu()
        self._flags = list(map(private.sync_flags_of, parts.replicated))
        self._weights = parts.trained + _restorable(parts.untrained)
        self._versions = private.versions_in(self._weights)
        self.aliases = Aliases(self._weights)
        self._modes = Modes(parts, self._weights)
        found = [each for each in self._weights if each.grad is not None]
        self.accumulating = accumulation.begin(parts, found)
        self._gradients = [(each, each.grad) for each in self.accumulating] if found else []
        # A gradient that is used up is not kept, because the block may want to free it.
        self._had_gradient = _weak_gradients(parts.trained) if found else []
        sharded = parts.modules_that(private.is_sharded_class)
        self._unreduced = private.fsdp_accumulation(sharded) if sharded else []
        self._lazy: list[torch.Tensor] = []
        self._others: list[tuple[Callable[[Any], object], Any]] = []
        self._copies: list[_Entries | _Weights | _State] = []
        self._copied: set[int] = set()  # This has the ids of states, scalers and parameters.
        self._was_changed_early = False

    @property
    def keeps_gradients(self) -> bool:
        return bool(self._gradients)

    def copy_at_start(self, *, with_weights: bool) -> None:
        """If memory runs out in here, restore() is still right until the block runs."""
        parts = self._parts
        for part in parts.others:
            self._others.append((part.load_state_dict, copy.deepcopy(part.state_dict())))
        for module in parts.modules_that(_has_extra_state):
            self._others.append((module.set_extra_state, _copy_of_state(module.get_extra_state())))
        if self._gradients or self._unreduced:
            self._gradients = [(each, _copy_of_state(grad)) for each, grad in self._gradients]
            self._unreduced = [(at, name, _copy_of_sum(it)) for at, name, it in self._unreduced]
        for _, buffers in parts.buffers:
            values = {name: each for name, each in buffers.items() if not is_lazy(each)}
            if len(values) < len(buffers):
                self._lazy += filter(is_lazy, buffers.values())
            self._copies.append(_Entries(buffers, values))
        for optimizer in parts.optimizers:
            for group in optimizer.param_groups:
                settings = dict(group)
                del settings["params"]
                settings.pop("param_names", None)
                self._copies.append(_Entries(group, settings))
        if with_weights:
            self._copy_weights(self._weights)
            for optimizer in parts.optimizers:
                self.copy_optimizer(optimizer)

    @torch.no_grad()
    def copy_optimizer(self, optimizer: Optimizer) -> None:
        """A wrapper such as Lookahead has its inner optimizer's parameters, but not its state."""
        self._copy_weights(parameters_of(optimizer))
        if id(state := optimizer.state) not in self._copied:
            self._copies.append(_State(state))
            self._copied.add(id(state))

    @torch.no_grad()
    def _copy_weights(self, weights: Iterable[torch.Tensor]) -> None:
        new = {id(each): each for each in weights if id(each) not in self._copied}
        self._was_changed_early = not self._are_weights_safe()
        self._copies.append(_Weights(new.values()))
        self._copied.update(new)

    def copy_scaler(self, scaler: torch.amp.GradScaler) -> None:
        if id(scaler) not in self._copied:
            state = {name: vars(scaler)[name] for name in private.SCALER_STATE}
            self._copies.append(_Entries(vars(scaler), state))
            self._copied.add(id(scaler))

    def why_beyond_restoring(self) -> str:
        if not all(map(is_lazy, self._lazy)):
            return "the block has initialized a lazy module's buffers. Run the model once before"
        if not self._are_weights_safe():
            return "a parameter was changed in place before the optimizer ran. Pass keep_copy=True"
        return self._modes.why_beyond_restoring()

    def _are_weights_safe(self) -> bool:
        """Returns whether all parameters are unchanged, or have been copied."""
        now = private.versions_in(self._weights)
        if self._was_changed_early or not self.aliases.changed() <= self._copied:
            return False
        return all(
            before == after or id(each) in self._copied
            for each, before, after in zip(self._weights, self._versions, now, strict=True)
        )

    @torch.no_grad()
    def restore(self) -> None:
        private.reset_fsdp(self._parts.modules)
        for model, flags in zip(self._parts.replicated, self._flags, strict=True):
            private.reset_ddp(model, flags)
        self._modes.restore()
        for load, state in self._others:
            load(state)
        for each in reversed(self._copies):  # The oldest copy of a shared tensor comes last.
            each.restore()
        torch.set_rng_state(self._random[0].get_state())
        if self._random[1] is not None:
            torch.cuda.set_rng_state(self._random[1])

    def has_let_gradients_go(self) -> bool:
        """Returns whether the block has removed all the gradients that it found, as a plain
        zero_grad() does."""
        return bool(self._had_gradient) and not any(
            each.grad is not None and each.grad is found() for each, found, _ in self._had_gradient
        )

    @torch.no_grad()
    def restore_gradients(self, *, keeps_zeros: bool) -> None:
        """A job that calls zero_grad(set_to_none=False) counts on finding tensors of zeros."""
        kept = {id(each): gradient for each, gradient in self._gradients}
        for each, _, is_sparse in self._had_gradient if keeps_zeros else ():
            if id(each) in kept:
                continue
            if each.grad is not None:
                kept[id(each)] = (each.grad.detach() if each.grad.grad_fn else each.grad).zero_()
            elif not is_sparse:
                kept[id(each)] = torch.zeros_like(each, dtype=getattr(each, "grad_dtype", None))
        for root in self._parts.roots:
            root.zero_grad()
        for each in self._weights:
            each.grad = kept.get(id(each))
        for owner, name, value in self._unreduced:
            setattr(owner, name, value)
        for optimizer in self._parts.optimizers:
            private.forget_loss_scale(optimizer)


def _restorable(untrained: list[torch.Tensor]) -> list[torch.Tensor]:
    """Sifts the parameters that no optimizer has, such as those of a moving average."""
    if not untrained:
        return untrained
    # FSDP2 frees the gathered form of a parameter, which a module may have at this moment.
    if shards := private.shards_of_gathered_parameters():
        untrained = [shards.get(id(each), each) for each in untrained]
    return [each for each in untrained if not is_lazy(each) and not each.is_inference()]


def _weak_gradients(
    parameters: list[torch.Tensor],
) -> list[tuple[torch.Tensor, weakref.ref[torch.Tensor], bool]]:
    """Lists each parameter that has a gradient, with that gradient and whether it is sparse."""
    gradients = ((each, each.grad) for each in parameters)
    return [(each, weakref.ref(it), it.is_sparse) for each, it in gradients if it is not None]


def _has_extra_state(kind: type[Module]) -> bool:
    return (
        kind.get_extra_state is not Module.get_extra_state
        and kind.set_extra_state is not Module.set_extra_state
    )


def _copy_of_sum(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _random_state_of_gpu() -> torch.Tensor | None:
    return torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
