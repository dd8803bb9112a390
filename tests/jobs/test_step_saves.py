"""A skip leaves alone the checkpoint that another thread is writing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, check_sum, ones
from harness.order import post, wait_for


def save_until(done):
    while not done.wait(0.001):
        torch.save(torch.ones(4), "shard.pt")


@pytest.mark.preload("torch._dynamo")
def test_a_rank_without_a_call_in_flight_may_save_throughout_a_skip(run_nccl):
    def job(rank):
        model, done = torch.nn.Linear(2, 2), threading.Event()
        optimizer = torch.optim.SGD(model.parameters())
        check_sum()
        saving = ThreadPoolExecutor().submit(save_until, done) if rank == 1 else None
        try:
            for number in range(3):
                with watchdog.step(model, optimizer) as step:
                    if rank == 1:
                        wait_for(f"called {number}")
                        step.skip()
                    dist.all_reduce(ones())
                    post(f"called {number}")
                    optimizer.step()
                assert step.skipped
        finally:
            done.set()
        if saving:
            saving.result()
        check_sum()

    assert_healthy(run_nccl(job, 2))
