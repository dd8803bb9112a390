"""Ranks with very many threads, or very many unfinished calls."""

import threading
import time

import pytest
import torch.distributed as dist

import watchdog
from harness import assert_verdict, check_sum, ones, warm_up
from harness.order import hang


def test_the_stack_that_matters_survives_two_hundred_deep_threads(run_gloo):
    def job(rank):
        def descend(depth):
            descend(depth - 1) if depth else time.sleep(600)

        for number in range(200 * rank):
            threading.Thread(target=descend, args=(500 + number,), daemon=True).start()
        warm_up()
        watchdog.enable(timeout=1)
        hang() if rank else check_sum()

    assert_verdict(run_gloo(job, 2), "StallError", says=["hang() if rank"], suspects=[1])


@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter"])
def test_the_oldest_call_of_a_long_backlog_is_the_one_that_is_named(run_gloo, op):
    def job(rank, op=op):
        check_sum()
        if rank == 1:
            hang()
        call = dist.all_reduce if op == "all_reduce" else dist.reduce_scatter_tensor
        tensors = [ones()] if op == "all_reduce" else [ones(2), ones(4)]
        works = [call(*tensors, async_op=True) for _ in range(9000)]
        watchdog.enable(timeout=1)
        works[-1].wait()

    assert_verdict(run_gloo(job, 2), "StallError", suspects=[1], seq=2, op=op)
