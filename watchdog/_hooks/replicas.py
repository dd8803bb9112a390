"""Notices that a DDP model's parameters are stepped with no reduction, and sends their checksum.

Whoever reduces the gradients or averages the parameters, DDP or the job itself, must make a call at
least as large as the largest parameter. Only a run of steps without such a call gets a checksum.
The coordinator compares the ranks' checksums, and warns if they differ.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import _native as native
from .._inspect.exceptions import Frames, frames_of
from .._session.errors import HangError
from .._torch import private
from . import outside_groups
from .patches import Patches

# A job that goes on is warned only after this many optimizer steps without a reduction. Local SGD
# looks like the same mistake, but is not known to leave so many steps between averages.
_LONG_RUN = 2048
# A model gets its first checksum after this many optimizer steps, in case the job ends early.
_SHORT_RUN = 3
_STEPS_BETWEEN_LOOKS = 32
_ELEMENTS_AT_ONCE = 1 << 18  # This bounds the memory that a checksum takes.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Replica:
    """Remembers a DDP model, without keeping it or any tensor alive."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        members = tuple(dist.get_process_group_ranks(wrapper.process_group))
        _wrapped[members] += 1
        # The identity is equal on all members, because they wrap their models in one order.
        self.identity = members, _wrapped[members]
        self.name = type(wrapper.module).__name__
        self.wrapper, self.module = weakref.ref(wrapper), weakref.ref(wrapper.module)
        self.parameter_ids = {
            id(each)
            for name, each in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }
        # This is the most steps seen between two reductions, and 0 before the first.
        self.longest_gap = 0

    def may_differ_on_purpose(self) -> bool:
        if (wrapper := self.wrapper()) is None:
            # The job has dropped its DDP wrapper, which is no mistake if it ever reduced.
            return self.longest_gap > 0
        return private.has_changed_reduction(wrapper)


@dataclass
class _Checksum:
    key: int
    length: int  # This many steps had passed without a reduction when the checksum was taken.
    value: torch.Tensor  # This stays on its device until it is needed, so that no step waits.
    stack: Frames


class _Run:
    """Counts one optimizer's steps since the last call that may have reduced its gradients."""

    def __init__(self, replica: _Replica, largest: int) -> None:
        self.replica, self.largest = replica, largest
        self.steps, self.began, self.next_look = 0, 1, _SHORT_RUN
        self.calls = native.count_calls()
        self.checksum: _Checksum | None = None

    @property
    def length(self) -> int:
        return self.steps - self.began

    def look(self, optimizer: Optimizer) -> None:
        self.next_look = self.steps + _STEPS_BETWEEN_LOOKS
        self.catch_up()
        if self.replica.may_differ_on_purpose():
            self._begin_again()
        if not self.is_overdue():
            return
        is_long = self.length >= _LONG_RUN
        # The weights may not have moved yet in the first steps, so an early checksum is renewed.
        if is_long or self.checksum is None or self.checksum.length < _STEPS_BETWEEN_LOOKS:
            self.checksum = self._take_checksum(optimizer)
        if self.checksum is not None and is_long:
            self.next_look = sys.maxsize
            self.send()
            self.checksum = None
        elif self.checksum is not None:
            _unsent[self.replica] = self

    def catch_up(self) -> None:
        """Restarts the count of steps if a call since the last check may have been a reduction."""
        replica, before, self.calls = self.replica, self.calls, native.count_calls()
        if native.may_have_exchanged(self.largest, before):
            replica.longest_gap = max(replica.longest_gap, self.length, _STEPS_BETWEEN_LOOKS)
            self._begin_again()

    def is_overdue(self) -> bool:
        return self.length > 2 * self.replica.longest_gap

    def send(self) -> None:
        if (checksum := self.checksum) is not None and _may_use(checksum.value.device):
            native.note_checksum(
                {
                    "key": checksum.key,
                    "checksum": int(checksum.value) % (1 << 64),
                    "model": self.replica.name,
                    "steps": self.length,
                    "stack": checksum.stack,
                }
            )

    def _begin_again(self) -> None:
        self.began, self.checksum = self.steps, None

    def _take_checksum(self, optimizer: Optimizer) -> _Checksum | None:
        stepped = _stepped_by(optimizer, self.replica)
        if not stepped or self.replica.module() is None or not _may_use(stepped[0].device):
            return None
        alike = self.replica.identity, self.steps, [tuple(each.shape) for each in stepped]
        stack = frames_of(traceback.walk_stack(sys._getframe()))
        key = zlib.crc32(repr(alike).encode())
        return _Checksum(key, self.length, _checksum_of(stepped), stack)


_replicas: list[_Replica] = []
_wrapped: collections.Counter[tuple[int, ...]] = collections.Counter()
_runs: weakref.WeakKeyDictionary[Optimizer, list[_Run]] = weakref.WeakKeyDictionary()
# This has each model's count of unreduced steps with a checksum, to send if the job ends early.
_unsent: dict[_Replica, _Run] = {}


def install(patches: Patches) -> None:
    if private.DDP:
        patches.before(*private.SET_UP_DDP, _note_model)
        for each in (_replicas, _wrapped, _runs, _unsent):
            patches.on_undo(each.clear)


def note_step(optimizer: Optimizer) -> None:
    """Counts a step that has just been made. Most steps need nothing more."""
    if not _replicas or type(optimizer).__hash__ is None:
        return
    if (runs := _runs.get(optimizer)) is None:
        runs = _runs[optimizer] = []
        _outside_compiler()(lambda: runs.extend(_runs_of(optimizer)))
    for run in runs:
        run.steps += 1
        if run.steps >= run.next_look:
            _outside_compiler()(functools.partial(run.look, optimizer))


def finish() -> None:
    """Sends the checksums of runs whose reduction is overdue, as the job is about to end."""
    while _unsent:
        with _advisory():
            _, run = _unsent.popitem()
            run.catch_up()
            if run.checksum is None or not run.is_overdue():
                continue
            device = run.checksum.value.device
            # An exit must not wait for a GPU, which may be stuck.
            if _may_use(device) and (
                device.type == "cpu" or torch.cuda.current_stream(device).query()
            ):
                run.send()


def _note_model(wrapper: DistributedDataParallel) -> None:
    with _advisory():
        _replicas[:] = [each for each in _replicas if each.module() is not None]
        group = wrapper.process_group
        if group.size() > 1 and not outside_groups.is_outside(group):
            _replicas.append(_Replica(wrapper))
            _runs.clear()  # An optimizer may have been stepped before its model was wrapped.


def _runs_of(optimizer: Optimizer) -> Iterator[_Run]:
    for replica in _replicas:
        if replica in _unsent:  # Local SGD may make a new optimizer after each average.
            _unsent[replica].catch_up()
        if sizes := [each.numel() for each in _held_by(optimizer, replica) if each.requires_grad]:
            yield _Run(replica, max(sizes))


def _held_by(optimizer: Optimizer, replica: _Replica) -> list[torch.Tensor]:
    held = (each for group in optimizer.param_groups for each in group["params"])
    # A subclass, such as DTensor, may hold a shard, or make collectives when it is read.
    plain = (each for each in held if type(each) is torch.nn.Parameter)
    return [each for each in plain if id(each) in replica.parameter_ids]


def _stepped_by(optimizer: Optimizer, replica: _Replica) -> list[torch.Tensor]:
    return [each for each in _held_by(optimizer, replica) if each.grad is not None]


def _may_use(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type == "cpu"
    return not native.is_in_quarantine() and not torch.cuda.is_current_stream_capturing()


def _checksum_of(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Sums the bits of all elements, each with an odd weight that depends on its position.

    Integers wrap around, so the result is exact whatever the order in which a device adds.
    """
    device = tensors[0].device
    weights = torch.arange(1, 2 * _ELEMENTS_AT_ONCE, 2, device=device)
    total = torch.zeros((), dtype=torch.int64, device=device)
    for tensor in tensors:
        if tensor.device == device:
            bits = tensor.detach().flatten().view(_INTEGERS[tensor.element_size()])
            for part in torch.split(bits, _ELEMENTS_AT_ONCE):
                total = total * 1_000_003 + (part * weights[: len(part)]).sum()
    return total


@contextlib.contextmanager
def _advisory() -> Iterator[None]:
    """Swallows an error of the replica check, such as lack of memory, so the watchdog stays on."""
    try:
        yield
    except HangError:
        raise
    except Exception:
        return


@functools.cache
def _outside_compiler() -> Callable[[Callable[[], object]], None]:
    """Returns a function that runs its argument untraced, even inside a compiled step."""

    def run(work: Callable[[], object]) -> None:
        with _advisory():
            work()

    return torch.compiler.disable(run)  # type: ignore[no-untyped-call, no-any-return]
