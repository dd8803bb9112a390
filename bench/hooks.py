"""Times each case of hook_cases.py with the watchdog off and on, and the start of Python.

Each sample pairs two blocks in the same process, and the pairs of all cases are interleaved.
"""

import functools
import gc
import os
import resource
import shutil
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Callable
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which takes seconds in each rank.
import torch.distributed as dist

from . import nccl
from .calls import WARM_UP
from .figures import Findings, number
from .hook_cases import CASES
from .options import ROOT, Options
from .pairing import PairedRank, interleave, pin, switched, timed
from .processes import Job, in_new_interpreter, run_program
from .stats import median

_ROUNDS = 7
_BLOCK_MICROS = 8000
# A block on a GPU has at most this many repeats, so that its launch queue never fills.
_BURST = 100
_CLOCKS = {"thread": "", "process": ", all threads", "wall": ", wall time"}
_HEADS = ("µs", "Small", "Off", "Added", "Large", "Off", "Added")

_Key = tuple[int, int]  # A key is a case's place in CASES, and a size.
_Pairs = list[dict[str, float]]  # Each pair has the microseconds when "off" and when "on".
_Rows = dict[str, dict[str, _Pairs]]  # The keys are the row's name, and then the input's.


def measure(options: Options) -> Findings:
    found, rows = Findings(), _compare("gloo", "", options)
    rows |= _compare_starts(options)
    place = nccl.find_nccl(options)
    if place.kind == "absent":
        found.omit("NCCL", nccl.ABSENT)
    else:
        label = f"NCCL ({place.kind}): "
        rows |= in_new_interpreter(_compare, "nccl", label, options, limit=900, env=place.env)
    found.details["micros"] = rows
    lines = [_HEADS, ("---",) * len(_HEADS), *(_cells(*row) for row in rows.items())]
    found.markdown = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return found


def _cells(name: str, inputs: dict[str, _Pairs]) -> tuple[str, ...]:
    cells = [name]
    for label, pairs in inputs.items():
        added, low, high = median(each["on"] - each["off"] for each in pairs)
        interval = "" if low is None or high is None else f" ({number(low)} to {number(high)})"
        off = median(each["off"] for each in pairs).value
        cells += [label, number(off), number(added) + interval]
    return tuple(cells)


def _compare(backend: str, label: str, options: Options) -> _Rows:
    rows: _Rows = {}
    for ranks in 1, 2:
        cases = {at: case for at, case in enumerate(CASES) if (backend, ranks) in case.jobs}
        sizes = {at: _sizes(case.sizes, options) for at, case in cases.items()}
        rounds = _run(backend, ranks, [(at, size) for at in cases for size in sizes[at]], options)
        for at, case in cases.items():
            name = label + case.name + ", two ranks" * (ranks - 1) + _CLOCKS[case.clock]
            rows[name] = {
                f"{size:,} {case.unit.removesuffix('s') if size == 1 else case.unit}": [
                    {state: each[state][at, size] for state in each} for each in rounds
                ]
                for size in sizes[at]
            }
    return rows


def _sizes(sizes: tuple[int, int], options: Options) -> tuple[int, int]:
    return (sizes[0], sizes[0] + 2) if options.quick else sizes


def _run(
    backend: str, ranks: int, keys: list[_Key], options: Options
) -> list[dict[str, dict[_Key, float]]]:
    with Job(functools.partial(Rank, backend), ranks, limit=800) as job:

        def blocks(repeats: dict[_Key, int]) -> dict[_Key, float]:
            job.call("warm_up", 1 if options.quick else WARM_UP // ranks**3)
            return {key: job.call("block", *key, repeats[key])[0] for key in keys}

        repeats = dict.fromkeys(keys, 1)
        if not options.quick:
            trial = switched(job, True, functools.partial(blocks, repeats))
            most = _BURST if backend == "nccl" else sys.maxsize
            repeats = {key: min(most, 1 + int(_BLOCK_MICROS / trial[key])) for key in keys}
        run = functools.partial(blocks, repeats)
        variants = {
            state: functools.partial(switched, job, state == "on", run) for state in ("off", "on")
        }
        return interleave(variants, 1 if options.quick else _ROUNDS)


class Rank(PairedRank):
    def __init__(self, backend: str) -> None:
        pin(-1 - int(os.environ["RANK"]))
        # Under SCHED_BATCH a woken thread never preempts the caller, which steadies its CPU time.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        # A thousand groups need more descriptors than the usual soft limit allows.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
        gc.freeze()  # A full collection of torch's own objects would outlast any block.
        super().__init__(backend)

    def warm_up(self, calls: int) -> None:
        values = torch.zeros(1).to(self.device)
        for _ in range(calls):
            dist.all_reduce(values)

    def block(self, at: int, size: int, repeats: int) -> float:
        case = CASES[at]
        with case.prepare(size, self.device) as work:

            def repeat() -> None:
                for _ in range(repeats):
                    work()

            # The first pass is a warm-up. The watchdog reads a stack in full only the first time.
            for _ in range(2):
                micros = timed(repeat, repeats)[case.clock]
                self.synchronize()
        return micros


def _compare_starts(options: Options) -> _Rows:
    """Starts Python in two empty environments, of which one has our .pth file."""
    with tempfile.TemporaryDirectory() as folder:
        for state in "off", "on":
            venv.create(Path(folder, state), symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": str(Path(folder, "on"))})
        for name in "collective_watchdog.pth", "_collective_watchdog_startup.py":
            shutil.copy(ROOT / "packaging" / name, packages)
        inputs = {}
        for label, code in ("`pass`", "pass"), ("`import asyncio`", "import asyncio"):
            variants: dict[str, Callable[[], float]] = {
                state: functools.partial(_start, Path(folder, state, "bin/python"), code)
                for state in ("off", "on")
            }
            interleave(variants, 1)  # The first start writes the .pyc file.
            inputs[label] = interleave(variants, 1 if options.quick else 2 * _ROUNDS)
    return {"The start of Python, without and with the `.pth` file": inputs}


def _start(python: Path, code: str) -> float:
    # The child's clock includes its fork from this large process, so a shell forks it again.
    timing = f"{code}; import time; print(time.process_time_ns() / 1000)"
    return float(run_program(["sh", "-c", '"$@"; exit', "sh", python, "-I", "-c", timing], 60))
