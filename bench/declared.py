"""Calling-thread CPU of one call on a declared communicator, from Python: `with comm.call(...)`."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import watchdog

from .calls import WARM_UP
from .figures import Findings
from .options import Options
from .pairing import pin, timed
from .processes import Job
from .stats import median

TARGET = 3.0  # microseconds


def measure(options: Options) -> Findings:
    found = Findings()
    processes, calls = (1, 100) if options.quick else (9, 20_000)
    samples = []
    for _ in range(processes):
        with Job(Rank) as job:
            samples.append(job.call("costs", calls)[0])
    for case in samples[0]:
        found.add(f"a declared call, {case}", median(each[case] for each in samples), "us", TARGET)
    return found


class Rank:
    def __init__(self) -> None:
        pin(-1)
        watchdog.enable()

    def costs(self, calls: int) -> dict[str, float]:
        costs = {}
        for case, name in (("in turn", None), ("by name", "layers.0.weight")):
            declared = watchdog.Communicator(case, 0, 1, store=dist.HashStore(), by_name=bool(name))
            _reduce(declared, name, WARM_UP)
            with ThreadPoolExecutor(1) as caller:  # from 8 frames, as torch's calls are measured
                loop = functools.partial(_reduce, declared, name, calls)
                costs[case] = caller.submit(timed, loop, calls).result()["thread"]
        return costs


def _reduce(declared: watchdog.Communicator, name: str | None, calls: int) -> None:
    values = torch.zeros(4)
    for _ in range(calls):
        with declared.call("all_reduce", values, operator="sum", name=name):
            pass
