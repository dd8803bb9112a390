"""Measures the CPU time that the watchdog adds to the caller of one four-float all_reduce.

Torch reads its environment variables once, so each configuration of torch gets its own process. Two
equal processes differ a little for as long as they live, so each sample comes from a fresh set of
processes, as the median of its rounds. The watchdog is switched on and off within the process that
has torch's defaults.
"""

import contextlib
import functools
import os
import pickle
import statistics
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from . import nccl
from .figures import Findings
from .options import Options
from .pairing import Block, Caller, PairedRank, interleave, pin, switched, timed
from .processes import Job, in_new_interpreter
from .stats import Estimate, median

CASES = {"gloo": ("shallow", "60 frames", "async"), "nccl": ("sync", "async")}
# Flight Recorder is on by default, and either variable may size its buffer.
_RECORDER_OFF = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}
_RECORDER_ON = dict.fromkeys(_RECORDER_OFF, "2000")
_PROCESSES = {
    "bare": _RECORDER_OFF,
    "bare again": _RECORDER_OFF,
    "default": _RECORDER_ON,
    "detail": _RECORDER_ON | {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"},
}
# The caller waits for the GPU after this many calls, so that its launch queue never fills.
_BURST = 100
_DEPTH = 60
_MOST_SHARE = 0.25  # A call should cost at most this share of what Flight Recorder adds.

Round = dict[str, dict[str, Block]]  # The keys are the variant, and then the case.


@dataclass(frozen=True)
class Size:
    sets: int
    rounds: int
    calls: int  # This many calls are timed as one block.
    warm_up: int


# This many calls follow each enable(), to touch every page of the watchdog's 4,096 call records.
WARM_UP = 4200
_QUICK = Size(sets=2, rounds=1, calls=100, warm_up=100)
_SIZES = {"gloo": Size(20, 6, 1500, WARM_UP), "nccl": Size(9, 3, 1000, WARM_UP)}


def measure(options: Options) -> Findings:
    found = _compare("gloo", "Gloo", options)
    place = nccl.find_nccl(options)
    found.details["nccl"] = place.kind
    if place.kind == "absent":
        found.omit("NCCL", nccl.ABSENT)
    else:
        label = f"NCCL ({place.kind})"
        found.extend(in_new_interpreter(_compare, "nccl", label, options, limit=900, env=place.env))
    return found


def measure_own_ranks(job: Caller, backend: str, label: str, options: Options) -> Findings:
    """Measures on torchrun's ranks, with torch as the user set it up. Each round is a sample."""
    size = _QUICK if options.quick else Size(20, 1, 500, WARM_UP)
    rounds = interleave(_switched_variants(job, size), size.sets)
    return _summarise([[each] for each in rounds], backend, label, has_targets=False)


def _compare(backend: str, label: str, options: Options) -> Findings:
    size = _QUICK if options.quick else _SIZES[backend]
    sets = [_run_set(backend, size, seed) for seed in range(size.sets)]
    return _summarise(sets, backend, label, has_targets=True)


def _run_set(backend: str, size: Size, seed: int) -> list[Round]:
    def make() -> Rank:
        pin(-1)
        # Under SCHED_BATCH Gloo's worker never preempts the caller, so the number of context
        # switches is always two for each call.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return Rank(backend)

    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(Job(make, env={"TORCH_DISTRIBUTED_DEBUG": "OFF"} | env))
            for name, env in _PROCESSES.items()
        }
        variants = _switched_variants(jobs["default"], size)
        for name, job in jobs.items():
            # DETAIL makes several collectives for each one, and is far too slow to need precision.
            share = 10 if name == "detail" else 1
            _blocks(job, size.warm_up // share, 1)
            if job.call("is_flight_recorded") != [not name.startswith("bare")]:
                raise RuntimeError(f"Flight Recorder ignored its variables in the {name} process")
            if name != "default":
                variants[name] = functools.partial(_blocks, job, _BURST, size.calls // share)
        return interleave(variants, size.rounds, seed)


def _switched_variants(job: Caller, size: Size) -> dict[str, Callable[[], Any]]:
    run = functools.partial(_blocks, job, size.warm_up, size.calls)
    states = {"default": False, "default again": False, "watchdog": True}
    return {name: functools.partial(switched, job, on, run) for name, on in states.items()}


def _blocks(job: Caller, warm_up: int, calls: int) -> dict[str, Block]:
    blocks: dict[str, Block] = job.call("blocks", warm_up, calls)[0]
    return blocks


def _summarise(sets: list[list[Round]], backend: str, label: str, has_targets: bool) -> Findings:
    found = Findings()
    for case in CASES[backend]:
        cost = functools.partial(_cost, sets, case)
        name, has_bare = f"{label}, {case}", "bare" in sets[0][0]
        added = {"watchdog": cost("watchdog", "default")}
        target, rule = None, ""
        found.add(f"{name}: torch's default", cost("default"), "us")
        if has_bare:
            added |= {"Flight Recorder": cost("default", "bare")}
            found.add(f"{name}: without Flight Recorder", cost("bare"), "us")
            found.add(f"{name}: Flight Recorder adds", added["Flight Recorder"], "us")
            found.add(f"{name}: DETAIL adds", cost("detail", "default"), "us")
        if has_targets:
            target = _MOST_SHARE * added["Flight Recorder"].value
            rule = f"{_MOST_SHARE} of Flight Recorder's"
        found.add(f"{name}: watchdog adds", added["watchdog"], "us", target, rule)
        found.add(
            f"{name}: watchdog adds, all threads", cost("watchdog", "default", "process"), "us"
        )
        added["control"] = cost("default again", "default")
        found.add(f"{name}: control, off against off", added["control"], "us")
        if has_bare:
            found.add(f"{name}: control, two equal processes", cost("bare again", "bare"), "us")
        found.details[name] = {"added_us": added}
    return found


def _cost(
    sets: list[list[Round]], case: str, variant: str, base: str = "", clock: str = "thread"
) -> Estimate:
    def difference(blocks: Round) -> float:
        return blocks[variant][case][clock] - (blocks[base][case][clock] if base else 0)

    return median(statistics.median(map(difference, rounds)) for rounds in sets)


class Rank(PairedRank):
    def __init__(self, backend: str, alone: bool = False) -> None:
        """`alone` makes the calls in a group of one, where waiting for peers adds no noise."""
        super().__init__(backend)
        self._cases = CASES[backend]
        self._values = torch.zeros(4).to(self.device)
        self._group = dist.new_subgroups(1)[0] if alone else None
        # Calls are made on a new thread, whose stack has 8 frames where this thread's has 20.
        self._caller = ThreadPoolExecutor(1, initializer=self.use_device)

    def blocks(self, warm_up: int, calls: int) -> dict[str, Block]:
        self._block(self._cases[0], warm_up)
        return {case: self._block(case, calls) for case in self._cases}

    def is_flight_recorded(self) -> bool:
        c10d: Any = torch._C._distributed_c10d
        world: Any = dist.group.WORLD
        name = world._get_backend(self.device).name()  # Each backend has a recorder of its own.
        if name == "nccl2":
            dump = functools.partial(c10d._dump_fr_trace, backend=name)
        else:
            dump = c10d._dump_nccl_trace if name == "nccl" else c10d._dump_fr_trace
        return bool(pickle.loads(dump(True, False, False)).get("entries"))

    def _block(self, case: str, calls: int) -> Block:
        burst = min(calls, _BURST) if self.device.type == "cuda" else calls
        loop = functools.partial(self._start_and_wait if case == "async" else self._reduce, burst)
        depth = _DEPTH if case == "60 frames" else 0
        bursts = []
        for _ in range(calls // burst):
            timing = self._caller.submit(_deepened, depth, functools.partial(timed, loop, burst))
            bursts.append(timing.result())
            self.synchronize()
        return {clock: statistics.fmean(each[clock] for each in bursts) for clock in bursts[0]}

    def _reduce(self, calls: int) -> None:
        values, group = self._values, self._group
        for _ in range(calls):
            dist.all_reduce(values, group=group)

    def _start_and_wait(self, calls: int) -> None:
        values, group = self._values, self._group
        for _ in range(calls):
            work: Any = dist.all_reduce(values, group=group, async_op=True)
            work.wait()


def _deepened(depth: int, work: Callable[[], Block]) -> Block:
    """Runs `work` on a stack of at least `depth` frames, counting two for `work` itself."""
    frames = sum(1 for _ in traceback.walk_stack(sys._getframe())) + 2
    return _deepened(depth, work) if frames < depth else work()
