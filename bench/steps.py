"""Measures the share that the watchdog adds to a DDP and an FSDP2 step of a small transformer.

A step's wall time varies by far more than the target, so the share is also found by accounting. It
counts what a step does, and charges the CPU time of each: its collectives, on all threads; its
changes of the watchdog's timer; and its passes through our hooks. Those costs come from tight
loops, so accounting misses the cold caches of a real step. The background threads are measured in
one long run, which includes the search for a slowdown.
"""

import ctypes
import fcntl
import functools
import gc
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # DDP imports it, which takes seconds in each rank.
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from watchdog._session import session
from watchdog._torch import private

from . import calls, nccl, usage
from .figures import Findings
from .options import Options
from .pairing import Block, Caller, interleave, pin, switched, timed
from .processes import ChildFailed, Job
from .stats import median
from .transformer import Transformer

RANKS = 2
KINDS = ("DDP", "FSDP2")
TARGET_PERCENT = 0.1
# A full run has these rounds, seconds of training in each, warm-up calls and timed calls. With
# less training, a round would mostly measure the ranks connecting after enable().
_FULL = (7, 2.0, calls.WARM_UP, 1500)
LONG_RUN = 48  # With the default warn_after, these seconds cover one whole round of sampling.


def measure(options: Options) -> Findings:
    has_gpus = nccl.find_nccl(options).kind == "real" and torch.cuda.device_count() >= RANKS
    backend, label = ("nccl", "NCCL (real)") if has_gpus else ("gloo", "Gloo")
    found = Findings()
    for kind in KINDS:
        with Job(functools.partial(_pinned_rank, backend, kind, options), RANKS, limit=600) as job:
            found.extend(compare(job, f"{kind}, {label}", options))
        _try_detail(found, backend, kind, label, options)
    return found


def compare(job: Caller, name: str, options: Options) -> Findings:
    rounds, seconds, warm_up, loop = (2, 0.01, 1, 100) if options.quick else _FULL
    per_step, step_seconds = job.call("try_step")[0]
    steps = math.ceil(seconds / step_seconds)

    def on_slowest_rank(method: str, *arguments: object) -> Block:
        blocks = job.call(method, *arguments)
        return {key: max(block[key] for block in blocks) for key in blocks[0]}

    run = functools.partial(on_slowest_rank, "block", steps, warm_up, loop)
    states = {"off": False, "off again": False, "on": True}
    variants = {state: functools.partial(switched, job, on, run) for state, on in states.items()}
    samples = interleave(variants, rounds)
    step = statistics.median(each["off"]["wall"] for each in samples)
    long_steps = steps if options.quick else math.ceil(LONG_RUN * 1e6 / step)
    long = switched(job, True, functools.partial(on_slowest_rank, "run_long", long_steps))

    def wall_share(state: str) -> list[float]:
        return [100 * (each[state]["wall"] / each["off"]["wall"] - 1) for each in samples]

    def share(key: str, count: float) -> list[float]:
        return [100 * count * (each["on"][key] - each["off"][key]) / step for each in samples]

    in_timer = 100 * long["alarm changes"] * alarm_micros() / 2 / step
    in_calls = [each + in_timer for each in share("call", per_step)]
    in_hooks = share("hooks", 1)
    background = 100 * long["background"] / long["wall"]
    total = [sum(each) + background for each in zip(in_calls, in_hooks, strict=True)]

    found = Findings(details={name: samples, f"{name}, long run": long})
    setting = f"{len(job.call('is_watched'))} ranks, collectives per step: {per_step}"
    found.add(f"{name}: step", median(s["off"]["wall"] / 1000 for s in samples), "ms", note=setting)
    found.add(f"{name}: added, by accounting", median(total), "%", TARGET_PERCENT)
    note = f"changes of the timer per step: {long['alarm changes']:.1f}"
    found.add(f"{name}:   of that, in calls", median(in_calls), "%", note=note)
    found.add(f"{name}:   of that, in hooks", median(in_hooks), "%")
    found.add(f"{name}:   of that, background threads", background, "%")
    found.add(f"{name}: added wall time", median(wall_share("on")), "%")
    found.add(f"{name}: control, off against off", median(wall_share("off again")), "%")
    return found


def alarm_micros() -> float:
    """Returns the cost of setting and stopping the watchdog's timer, which a tight loop hides."""
    libc, calls = ctypes.CDLL(None), 2000
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
    setting, stopping = (ctypes.c_long * 4)(0, 0, 0, 55_000_000), (ctypes.c_long * 4)()

    def seconds(check: Any, set_timer: Any) -> float:
        started = time.thread_time()
        for when in (setting, stopping) * calls:
            check(timer, fcntl.F_GETSIG)
            set_timer(timer, 0, when, None)
        return time.thread_time() - started

    added = seconds(libc.fcntl, libc.timerfd_settime) - seconds(libc.abs, libc.abs)
    os.close(timer)
    return added * 1e6 / calls


def _try_detail(found: Findings, backend: str, kind: str, label: str, options: Options) -> None:
    """Measures torch's DETAIL mode. A crash in that mode is reported, and is not a failure."""
    name = f"{kind}, {label}: DETAIL adds wall time"
    make = functools.partial(_pinned_rank, backend, kind, options)
    try:
        with (
            Job(make, RANKS, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, limit=120) as detailed,
            Job(make, RANKS, limit=120) as plain,
        ):
            jobs = {"detail": detailed, "plain": plain}
            variants = {
                key: functools.partial(job.call, "block", 1, 1, 1) for key, job in jobs.items()
            }
            samples = interleave(variants, 1 if options.quick else 8)
    except ChildFailed as error:
        found.omit(name, str(error).splitlines()[0])
        found.details[name] = str(error)
    else:
        ratios = [each["detail"][0]["wall"] / each["plain"][0]["wall"] for each in samples]
        found.add(name, median(100 * (ratio - 1) for ratio in ratios), "%")


def _world() -> Any:
    return dist.group.WORLD


def _pinned_rank(backend: str, kind: str, options: Options) -> "Rank":
    if backend == "gloo":
        pin(int(os.environ["RANK"]))
    return Rank(backend, kind, options)


class Rank(calls.Rank):
    def __init__(self, backend: str, kind: str, options: Options) -> None:
        super().__init__(backend, alone=True)
        torch.manual_seed(0)
        transformer = Transformer(width=32 if options.quick else 256).to(self.device)
        self._tokens = transformer.batch().to(self.device)
        self._model: torch.nn.Module = transformer
        if kind == "DDP":
            self._model = torch.nn.parallel.DistributedDataParallel(transformer)
        else:
            mesh = DeviceMesh.from_group(_world(), self.device.type)
            for module in (*transformer.layers, transformer):
                fully_shard(module, mesh=mesh)
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        self._passes = self._collections = 0
        self._train(2)  # DDP rebuilds its buckets in the second step.

    def try_step(self) -> tuple[int, float]:
        """Returns the collectives that a step makes, and its seconds. Counts its other events."""
        self._count_events()
        count = _world()._get_sequence_number_for_group
        before, started = count(), time.perf_counter()
        self._train(1)
        return count() - before, time.perf_counter() - started

    def block(self, steps: int, warm_up: int, loop: int) -> Block:
        self._block(self._cases[0], warm_up)
        per_call = self._block(self._cases[0], loop)["process"]
        hooks = self._time_hooks(loop)
        self._train(math.ceil(steps / 4))  # The watchdogs reconnect during these untimed steps.
        block = timed(functools.partial(self._train, steps), steps)
        return block | {"call": per_call, "hooks": hooks}

    def run_long(self, steps: int) -> Block:
        """Trains with the watchdog on. Each figure is for one step."""
        native: Any = session.native
        self._train(1)
        clock, changes = usage.BackgroundClock(), native.alarm_changes()
        block = timed(functools.partial(self._train, steps), steps)
        block["background"] = clock.seconds() * 1e6 / steps
        block["alarm changes"] = (native.alarm_changes() - changes) / steps
        return block

    def _count_events(self) -> None:
        """Counts a step's garbage collections, and its calls of the FSDP methods that we wrap."""
        wrapped = {each.get().__code__ for each in private.fsdp_names()[1]}

        def count(frame: Any, event: str, _: object) -> None:
            self._passes += event == "call" and frame.f_code in wrapped

        before = sum(each["collections"] for each in gc.get_stats())
        sys.setprofile(count)
        # On a GPU, backward would otherwise run on a thread that is not profiled.
        with torch.autograd.set_multithreading_enabled(False):
            self._train(1)
        sys.setprofile(None)
        self._collections = sum(each["collections"] for each in gc.get_stats()) - before

    def _time_hooks(self, loop: int) -> float:
        """Returns the microseconds of a step's hooked functions, given next to nothing to do."""
        weight = torch.ones((), requires_grad=True)
        loss, optimizer = weight.sum(), torch.optim.SGD([torch.ones(())])
        module: Any = type("Module", (), {private.FSDP_MODULE_NAME: "layers.0"})()
        method: Callable[[object], object] = id
        if self.is_watched():
            native: Any = session.native
            method = native.wrap_for_subject(method, private.FSDP_MODULE_NAME)

        def run() -> None:
            torch.autograd.backward(loss, retain_graph=True)
            optimizer.step()
            for _ in range(self._passes):
                method(module)
            for _ in range(self._collections):
                gc.collect(0)

        return statistics.median(timed(run, 1)["thread"] for _ in range(loop))

    def _train(self, steps: int) -> None:
        for _ in range(steps):
            self._optimizer.zero_grad()
            self._model(self._tokens).backward()
            self._optimizer.step()
        self.synchronize()
