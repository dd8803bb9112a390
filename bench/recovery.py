"""Measures how soon the next step begins after a fault, and what a step without one costs.

A step's wall time varies by far more than the target, so its cost is also timed directly: the time
that a real step spends entering its block, in the vote and leaving, less that of a plain step
between the same lines. Of the ranks, the one that reaches the vote last counts, since the others
would have waited for it in the next collective.
"""

import contextlib
import functools
import os
import statistics
import time
from typing import Any

import torch
import torch._dynamo  # DDP imports it, which takes seconds in each rank.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import watchdog

from .figures import Findings
from .options import Options
from .pairing import interleave, pin
from .processes import Job
from .stats import Estimate, median
from .transformer import Transformer

RANKS = 4
TARGET_SECONDS = 0.3
TARGET_PERCENT = 0.5
PROVED = ("a proved mismatch", "a proved deadlock")
FAULTS = ("an exception", "step.skip()", *PROVED)


def measure(options: Options) -> Findings:
    found = Findings()
    with Job(FaultyRank, RANKS) as job:
        for fault in FAULTS:
            samples = [_survive(job, fault) for _ in range(2 if options.quick else 11)]
            whole, after_error = map(median, zip(*samples, strict=True))
            found.add(f"next step after {fault}", after_error, "s", TARGET_SECONDS)
            if fault in PROVED:
                found.add("  from the faulty call, with its diagnosis", whole, "s")
    # The first block installs hooks on all optimizers, so the plain steps need other processes.
    with (
        Job(functools.partial(HealthyRank, options, in_block=True), 2) as job,
        Job(functools.partial(HealthyRank, options, in_block=False), 2) as control,
    ):
        found.extend(_cost(job, control, options))
    return found


def time_to_next_step(job: Job, fault: str, count: int) -> Estimate:
    return median(_survive(job, fault)[0] for _ in range(count))


def _survive(job: Job, fault: str) -> tuple[float, float]:
    """Returns the time until all ranks begin the next step, from the fault and from its error."""
    faulted, raised, began = map(max, zip(*job.call("survive", fault), strict=True))
    return began - faulted, began - raised


def _cost(job: Job, control: Job, options: Options) -> Findings:
    rounds, steps = (2, 2) if options.quick else (15, 6)
    jobs = {"plain": control, "plain again": control, "in a block": job}
    variants = {name: functools.partial(each.call, "train", steps) for name, each in jobs.items()}
    samples = interleave(variants, rounds)

    def wall(sample: Any, state: str) -> float:
        return float(max(rank["wall"] for rank in sample[state]))

    def wall_share(state: str) -> Estimate:
        return median(100 * (wall(each, state) / wall(each, "plain") - 1) for each in samples)

    step = statistics.median(wall(each, "plain") for each in samples)

    def spans(state: str) -> list[float]:
        return [
            min(of_ranks)
            for each in samples
            for of_ranks in zip(*(rank["added"] for rank in each[state]), strict=True)
        ]

    # The spans include torch's way into and out of optimizer.step(), as those of a plain step do.
    plain, in_block = spans("plain"), spans("in a block")
    added = [with_block - without for with_block, without in zip(in_block, plain, strict=True)]
    found = Findings(details={"steps": samples})
    found.add("a DDP step", step * 1e3, "ms", note="2 ranks")
    found.add("watchdog.step adds", median(1e3 * each for each in added), "ms")
    found.add("  as a share", median(100 * each / step for each in added), "%", TARGET_PERCENT)
    found.add("  the timed spans with a block", median(1e3 * each for each in in_block), "ms")
    found.add("  the same spans without one", median(1e3 * each for each in plain), "ms")
    found.add("  added wall time", wall_share("in a block"), "%")
    found.add("  control, plain against plain", wall_share("plain again"), "%")
    return found


class FaultyRank:
    """Has the model of the restarts that it is compared with."""

    def __init__(self) -> None:
        watchdog.enable()
        dist.init_process_group("gloo")
        self._side: Any = dist.new_group()
        self._model = DistributedDataParallel(torch.nn.Linear(64, 64))
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01)

    def survive(self, fault: str) -> tuple[float, float, float]:
        """Returns when this rank made the fault, got its error, and began the step after that."""
        faulted = raised = began = 0.0
        for number in range(7):
            with watchdog.step(self._model, self._optimizer) as step:
                began = time.monotonic()  # All processes of a host share this clock.
                loss = self._model(torch.ones(8, 64)).sum()
                if number == 5 and dist.get_rank() == RANKS - 1:
                    faulted = time.monotonic()
                    try:
                        self._fail(fault, step)
                    finally:
                        raised = time.monotonic()
                loss.backward()
                self._optimizer.step()
                self._optimizer.zero_grad()
            if step.skipped != (number == 5):
                raise RuntimeError(f"step {number} went wrong: {step.cause}")
        return faulted, raised, began

    def _fail(self, fault: str, step: watchdog.step) -> None:
        if fault == "an exception":
            raise torch.OutOfMemoryError("the benchmark's fault")
        if fault == "step.skip()":
            step.skip()
        dist.barrier(self._side if fault == "a proved deadlock" else None)


class HealthyRank:
    def __init__(self, options: Options, *, in_block: bool) -> None:
        self._in_block = in_block
        pin(int(os.environ["RANK"]))
        watchdog.enable()
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        transformer = Transformer(width=32 if options.quick else 256)
        self._tokens, self._model = transformer.batch(), DistributedDataParallel(transformer)
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        self._stamps: list[float] = []
        self._optimizer.register_step_pre_hook(self._stamp)  # This runs after the vote.
        self._optimizer.register_step_post_hook(self._stamp)  # This runs before the global hooks.
        self.train(3)

    def _stamp(self, *_: object) -> None:
        self._stamps.append(time.perf_counter())

    def train(self, steps: int) -> dict[str, Any]:
        """Returns the seconds of a step, and those that each spent outside the training code."""
        parts = self._model, self._optimizer
        self._stamps.clear()
        for _ in range(steps):
            self._stamp()
            with watchdog.step(*parts) if self._in_block else contextlib.nullcontext():
                self._stamp()
                self._model(self._tokens).backward()
                self._stamp()
                self._optimizer.step()
                self._stamp()
                self._optimizer.zero_grad()
                self._stamp()
            self._stamp()
        stamps = self._stamps
        gaps = [end - start for start, end in zip(stamps[::2], stamps[1::2], strict=True)]
        added = [sum(gaps[at : at + 4]) for at in range(0, len(gaps), 4)]
        return {"wall": (stamps[-1] - stamps[0]) / steps, "added": added}
