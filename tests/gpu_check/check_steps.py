"""watchdog.step() on NCCL: a skip, and what the wait before the optimizer costs."""

import contextlib
import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import watchdog
from harness import assert_healthy, check_sum
from harness.order import wait_until_blocked

ROUNDS = 7


def make_model(depth, width):
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    model = DistributedDataParallel(layers.cuda())
    return model, torch.optim.AdamW(model.parameters())


def test_a_skipped_step(run_pair, nccl, seen):
    def job(rank):
        def train(numbers):
            model, optimizer = make_model(2, 64)
            skipped, recovery = [], 0
            for number in numbers:
                with watchdog.step(model, optimizer) as step:
                    loss = model(torch.full((8, 64), (number + rank) / 8).cuda()).sum()
                    if (number, rank) == (3, 1):
                        wait_until_blocked(0)
                        recovery = time.monotonic()
                        raise torch.OutOfMemoryError("the check's fault")
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                if step.skipped:
                    skipped.append(number)
                    recovery = time.monotonic() - recovery
            return skipped, recovery, [each.tolist() for each in model.parameters()]

        skipped, recovery, weights = train(range(6))
        is_equal = weights == train([0, 1, 2, 4, 5])[2]
        check_sum()
        return skipped, recovery, is_equal

    ranks = run_pair(job)
    assert_healthy(ranks)
    assert [rank.value[0] for rank in ranks] == [[3]] * 2
    assert nccl.is_standin or all(rank.value[2] for rank in ranks)
    weights = "the stand-in computes no weights" if nccl.is_standin else "the right weights"
    seen(f"the next step began {ranks[1].value[1]:.2f} s after the exception; {weights}")


def test_overlap_lost_to_a_step(run_pair, nccl, seen_cost):
    width, rows, steps = (64, 8, 2) if nccl.is_standin else (2048, 4096, 10 if nccl.gpus > 1 else 2)

    def job(rank):
        model, optimizer = make_model(8, width)
        inputs = torch.ones(rows, width).cuda()

        def millis_per_step(block):
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(steps):
                with block(model, optimizer):
                    model(inputs).mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            torch.cuda.synchronize()
            return (time.perf_counter() - started) / steps * 1e3

        blocks = (lambda *_: contextlib.nullcontext(), watchdog.step)
        return [list(map(millis_per_step, blocks)) for _ in range(ROUNDS + 1)][1:]

    ranks = run_pair(job)
    assert_healthy(ranks)
    seen_cost(ranks[0].value, "ms", "step", digits=2)
