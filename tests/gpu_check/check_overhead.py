"""What a small all_reduce costs with and without the watchdog. It is shown, not judged."""

import time

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, ones, warm_up

ROUNDS = 7
CALLS = 50


def micros_per_call(in_graph, repeats):
    values = ones()

    def block():
        for _ in range(CALLS):
            dist.all_reduce(values, dist.ReduceOp.MAX)

    if in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            block()
    run = graph.replay if in_graph else block
    run()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / (repeats * CALLS) * 1e6


@pytest.mark.parametrize("how", ["eager", "in a graph"])
def test_overhead(run_pair, nccl, seen_cost, how):
    # Ranks that share a GPU take turns on it, so each call lasts milliseconds.
    repeats = 20 if nccl.gpus > 1 else 1

    def job(rank):
        warm_up()
        pairs = []
        for _ in range(ROUNDS):
            without = micros_per_call(how != "eager", repeats)
            watchdog.enable()
            pairs.append((without, micros_per_call(how != "eager", repeats)))
            watchdog.fence()
            watchdog.disable()
        return pairs

    ranks = run_pair(job, enable=None)
    assert_healthy(ranks)
    seen_cost(ranks[0].value, "us", "call", digits=1)
