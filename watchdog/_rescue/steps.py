"""Follows optimizer steps, to tell which step this rank's weights are of.

The CPU only queues a step for the GPU, and goes on queueing behind a stuck collective. So a CUDA
event at each end of a step shows how far the GPU has really come.
"""

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from .. import _native as native
from .._hooks.patches import Patches
from .._torch import private


class Position(NamedTuple):
    """Says how far a rank's weights have come."""

    steps: int | None  # The count is None if the GPU is too far behind to tell.
    is_inside_step: bool = False
    # The CPU has begun a later step, so values that it holds do not belong to the weights.
    is_cpu_ahead: bool = False
    is_between_optimizers: bool = False


class _Mark(NamedTuple):
    steps: int = 0
    stepping: tuple[weakref.ref[Optimizer], ...] = ()  # One optimizer may call another.
    event: torch.cuda.Event | None = None
    is_between_optimizers: bool = False


class _Teams:
    """Learns which optimizers step together in one round, with no backward pass between them."""

    def __init__(self) -> None:
        self._rounds = collections.deque([set[weakref.ref[Optimizer]]()], maxlen=3)
        self._phase = 0

    def is_round_over(self) -> bool:
        return native.backward_phase() != self._phase

    def note(self, optimizer: Optimizer) -> bool:
        """Notes an optimizer's step. Returns whether another that usually steps with it is due."""
        own = weakref.ref(optimizer)
        if self._rounds[-1] and (own in self._rounds[-1] or self.is_round_over()):
            self._rounds.append(set())
        self._phase = native.backward_phase()
        *earlier, present = self._rounds
        present.add(own)
        usual = set.intersection(*earlier) if earlier else present
        return present < usual and any(each() is not None for each in usual - present)


# A mark is added as each optimizer step begins and ends. CUDA's launch queue blocks the CPU long
# before it is `maxlen` marks ahead of the GPU.
_marks = collections.deque([_Mark()], maxlen=1024)
_patches = Patches()
_last_hooks: dict[int, RemovableHandle] = {}  # The key is the optimizer's id.
# This has the optimizer that stepped last, and the version in which it left its last parameter.
_last_step: tuple[weakref.ref[Optimizer], dict[str, int]] | None = None
_uncounted: set[int] = set()  # The steps of these threads do not count.
_teams = _Teams()
_is_block_half_done = False


def switch(is_on: bool) -> None:
    if not is_on:
        _patches.undo()
    elif not _patches:
        count_afresh()
        _patches.on_undo(register_optimizer_step_pre_hook(_add_last_hook).remove)
        _patches.on_undo(register_optimizer_step_post_hook(_end).remove)


def count_afresh() -> None:
    """Restarts the count of optimizer steps. All ranks must call this at the same step."""
    global _marks, _last_step, _teams
    _marks, _last_step = collections.deque([_Mark()], maxlen=_marks.maxlen), None
    _teams = _Teams()
    note_block(is_half_done=False)


def note_block(*, is_half_done: bool) -> None:
    """Hears whether a block of watchdog.step() has run some of its optimizers, but not all."""
    global _is_block_half_done
    _is_block_half_done = is_half_done


def has_counted_last_update() -> bool:
    """Returns false if the weights may have been updated by hand, or under torch.compile."""
    if _last_step is None or (optimizer := _last_step[0]()) is None:
        return False
    return _version_of(optimizer) == _last_step[1]


def position() -> Position:
    marks = list(_marks)
    reached = list(itertools.takewhile(_is_reached, marks))
    if not reached:
        return Position(None)
    is_inside_step = any(each() is not None for each in reached[-1].stepping)
    is_cpu_ahead = len(reached) < len(marks)
    is_due = reached[-1].is_between_optimizers and (is_cpu_ahead or not _teams.is_round_over())
    return Position(reached[-1].steps, is_inside_step, is_cpu_ahead, is_due or _is_block_half_done)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Ignores this thread's steps. Torch's `get_state_dict` makes one with a rate of zero."""
    _uncounted.add(threading.get_ident())
    try:
        yield
    finally:
        _uncounted.discard(threading.get_ident())


def _is_reached(mark: _Mark) -> bool:
    return mark.event is None or bool(mark.event.query())  # type: ignore[no-untyped-call]


def _counts() -> bool:
    # Under torch.compile, our code would break the graph.
    return not is_dynamo_compiling() and threading.get_ident() not in _uncounted


def _add_last_hook(optimizer: Optimizer, *_: object) -> None:
    """Registers `_begin` as the optimizer's last pre-hook, because the other hooks may wait for
    other ranks or cancel the step."""
    if _counts():
        _remove_last_hook(optimizer)
        _last_hooks[id(optimizer)] = optimizer.register_step_pre_hook(_begin)


def _remove_last_hook(optimizer: Optimizer) -> None:
    if (hook := _last_hooks.pop(id(optimizer), None)) is not None:
        hook.remove()


def _begin(optimizer: Optimizer, *_: object) -> None:
    if _counts():
        stepping = (*_others_stepping(optimizer), weakref.ref(optimizer))
        _marks.append(_Mark(_marks[-1].steps, stepping, _record_event()))


def _end(optimizer: Optimizer, *_: object) -> None:
    global _last_step
    if _counts():
        _remove_last_hook(optimizer)
        _last_step = weakref.ref(optimizer), _version_of(optimizer)
        stepping, is_due = _others_stepping(optimizer), _teams.note(optimizer)
        _marks.append(_Mark(_marks[-1].steps + 1, stepping, _record_event(), is_due))


def _others_stepping(optimizer: Optimizer) -> tuple[weakref.ref[Optimizer], ...]:
    """Returns the other optimizers that are inside a step. One whose step has raised stays listed
    until it steps again."""
    stepping = _marks[-1].stepping
    return tuple(each for each in stepping if each() is not None and each() is not optimizer)


def _version_of(optimizer: Optimizer) -> dict[str, int]:
    # An optimizer that wraps another need not have parameters of its own.
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        return private.versions_of({"last": optimizer.param_groups[-1]["params"][-1]})
    return {}


def _record_event() -> torch.cuda.Event | None:
    # An error of the GPU is left for the job's own next call to raise.
    with contextlib.suppress(RuntimeError):
        if (device := native.device()) >= 0 and not torch.cuda.is_current_stream_capturing():
            event: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
            return event
    return None
