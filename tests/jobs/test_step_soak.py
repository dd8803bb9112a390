"""A job with many faults at random points. `make soak-steps` runs it with 200."""

import collections
import gc
import os
import random

import pytest
import torch
import torch.distributed as dist
from stepping import batch, replicated, run_out_of_memory, sharded, values_of

import watchdog
from bench import usage
from harness import assert_healthy
from harness.order import hang, meet, wait_until

FAULTS = int(os.environ.get("WATCHDOG_STEP_FAULTS", "14"))
SEED = int(os.environ.get("WATCHDOG_STEP_SEED", "0"))
KINDS = ("memory", "skip", "two ranks", "extra call", "other dtype", "deadlock", "stall")
POINTS = ("start", "forward", "loss", "backward", "gradients", "between optimizers")


def plan_faults(faults, seed, ranks):
    """Maps half of the steps, with the first among them, to a fault's kind, point and rank."""
    dice = random.Random(seed)
    numbers = [0, *dice.sample(range(1, 2 * faults), faults - 1)]
    return {
        number: (KINDS[at % len(KINDS)], dice.choice(POINTS), dice.randrange(ranks))
        for at, number in enumerate(numbers)
    }


def make_fault(kind, culprit, step, side):
    rank = dist.get_rank()
    if kind == "other dtype":
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == culprit else torch.float32))
    elif kind == "two ranks" and rank == (culprit + 1) % dist.get_world_size():
        run_out_of_memory()
    elif rank != culprit:
        return
    elif kind == "memory":
        run_out_of_memory()
    elif kind in ("skip", "two ranks"):
        step.skip()
    elif kind == "stall":
        with watchdog.section("a stuck kernel", timeout=0.2):
            hang()
    else:
        dist.barrier(side if kind == "deadlock" else None)


def train(make, numbers, plan, side, after_step=lambda number: None):
    model = make()
    weights = list(model.parameters())
    optimizers = torch.optim.AdamW(weights[:4]), torch.optim.SGD(weights[4:], 0.01, momentum=0.9)
    reach = [lambda point: None]

    def watch_middle(_module, _inputs, output):
        reach[0]("forward")
        output.register_hook(lambda _: reach[0]("backward"))

    getattr(model, "module", model)[2].register_forward_hook(watch_middle)
    skipped = []
    for number in numbers:
        with watchdog.step(model, optimizers, max_consecutive=99, max_share=1) as step:
            kind, at, culprit = plan.get(number, (None, None, None))

            def reach_point(point, kind=kind, at=at, culprit=culprit):
                if point == at:
                    make_fault(kind, culprit, step, side)

            reach[0] = reach_point
            reach_point("start")
            loss = model(batch(number)).square().mean()
            reach_point("loss")
            loss.backward()
            reach_point("gradients")
            optimizers[0].step()
            reach_point("between optimizers")
            optimizers[1].step()
            model.zero_grad()
        skipped += [number] * step.skipped
        after_step(number)
    return skipped, values_of(model, *optimizers)


def resources():
    return usage.thread_count(), usage.descriptor_count(), usage.memory_mb("RssAnon")


def level_resources(most_threads=10**6, most_descriptors=10**6):
    """Polls until the counts stand still within these limits. Helper threads come and go, and a
    failed backend is freed only once it has drained."""
    gc.collect()
    looks = collections.deque(maxlen=5)

    def is_level():
        threads, descriptors, _ = resources()
        looks.append((threads, descriptors))
        is_low = threads <= most_threads and descriptors <= most_descriptors
        return is_low and looks.count(looks[-1]) == looks.maxlen

    wait_until(is_level)
    return resources()


@pytest.mark.preload("torch._dynamo", "torch.distributed.fsdp")
@pytest.mark.timeout(300 + 10 * FAULTS)
@pytest.mark.parametrize(("make", "ranks"), [(replicated, 3), (sharded, 4)])
def test_a_job_with_faults_ends_like_one_without_their_batches(run_gloo, make, ranks):
    faults, seed, is_sharded = FAULTS, SEED, make is sharded

    def job(rank):
        make, side = sharded if is_sharded else replicated, dist.new_group()
        plan, steps = plan_faults(faults, seed, ranks), range(2 * faults + 2)
        watchdog.enable(action="warn")  # The blocks of the run without faults just run.
        _, expected = train(make, [each for each in steps if each not in plan], {}, side)
        watchdog.enable()
        seen = []

        def measure(number):
            if number == faults:
                meet("halfway")
                seen.append(level_resources())
                meet("measured")

        skipped, values = train(make, steps, plan, side, measure)
        assert skipped == sorted(plan)
        assert values == expected
        threads, descriptors, _ = seen[0]
        seen.append(level_resources(threads + 1, descriptors + 2))
        meet()
        return seen

    results = run_gloo(job, ranks, limit=200 + 10 * faults)
    assert_healthy(results)
    assert not any("may be wrong" in each.log for each in results)
    print("Threads, descriptors and MB, halfway and at the end:", [each.value for each in results])
    assert max(after[2] - before[2] for before, after in (each.value for each in results)) < 20
