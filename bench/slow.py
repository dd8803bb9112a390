"""Measures what the watchdog adds to a balanced step, and to one that it has to explain.

Wall time varies by far more than that, so this counts CPU time: that of our threads, plus the
calls of a step times the cost of one. A job's first minute is its dearest, because a slowdown that
stays the same is sampled ever more rarely.
"""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable

import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from . import calls, steps, usage
from .figures import Findings
from .options import Options
from .pairing import interleave, switched
from .processes import Job

# Each job has the most that it may cost, in percent.
JOBS = {"balanced": 0.1, "slow in its code": 0.5, "slow in its DataLoader": 0.5}
_STEP = 0.1
_COMPUTING = 0.015  # The tiny model takes about this much of a step.
_PAUSE = 0.1
_FRAMES = 60


def measure(options: Options) -> Findings:
    found = Findings()
    for name, target in JOBS.items():
        with Job(functools.partial(Rank, options), steps.RANKS) as job:
            per_step = job.call("try_step")[0][0]
            in_calls = per_step * _seconds_per_call(job, options)
            job.call("switch", True)
            results = job.call("train", name, 1 if options.quick else steps.LONG_RUN)
            warnings = job.output().count("waiting for rank")
        threads, step = max(results)
        note = f"{1000 * step:.0f} ms a step; {warnings} slowdown warnings"
        found.add(f"{name}: added", 100 * (threads + in_calls) / step, "%", target, note)
        found.add(f"{name}:   of that, on our threads", 100 * threads / step, "%")
        if warnings != int(name != "balanced") and not options.quick:
            found.failures.append(f"{name}: {warnings} slowdown warnings")
    return found


def _seconds_per_call(job: Job, options: Options) -> float:
    def run() -> float:
        return float(max(job.call("time_call", 100 if options.quick else 1500)))

    variants = {str(on): functools.partial(switched, job, on, run) for on in (False, True)}
    added = (each["True"] - each["False"] for each in interleave(variants, 5))
    return float(statistics.median(added) + steps.alarm_micros()) / 1e6


class Samples(Dataset[int]):
    def __init__(self, delay: float) -> None:
        self._delay = delay

    def __getitem__(self, index: int) -> int:
        time.sleep(self._delay)
        return index


def _deep_in_a_stack(work: Callable[[], None], frames: int = _FRAMES) -> None:
    return _deep_in_a_stack(work, frames - 1) if frames else work()


class Rank(steps.Rank):
    """Trains a tiny model and sleeps out the rest of a step, as a host does beside its GPU."""

    def __init__(self, options: Options) -> None:
        super().__init__("gloo", "DDP", dataclasses.replace(options, quick=True))

    def time_call(self, loop: int) -> float:
        return self.blocks(calls.WARM_UP, loop)[self._cases[0]]["process"]

    def train(self, name: str, seconds: float) -> tuple[float, float]:
        """Returns the CPU seconds of our threads in a step, and the step's own seconds."""
        is_late = name != "balanced" and dist.get_rank() == 1
        loads = "DataLoader" in name
        count = math.ceil(seconds / (_STEP if name == "balanced" else _STEP + _PAUSE))
        samples = Samples(_STEP + _PAUSE if is_late else 0)
        batches = (
            DataLoader(samples, sampler=range(count), num_workers=1) if loads else range(count)
        )

        def step() -> None:
            time.sleep(_STEP - _COMPUTING + (_PAUSE if is_late and not loads else 0))
            self._train(1)

        began, spent = time.monotonic(), usage.seconds_beside_training()
        for _ in batches:
            _deep_in_a_stack(step)
        spent = usage.seconds_beside_training() - spent
        return spent / count, (time.monotonic() - began) / count
