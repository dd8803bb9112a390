"""watchdog.fence(), and what a report says of tainted tensors."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, at_line, folder, ones, warm_up


def test_it_waits_for_calls_that_nobody_has_waited_for(run):
    def job(rank):
        watchdog.fence()
        warm_up()
        values = ones()
        if rank == 1:
            time.sleep(0.7)
            (folder() / "arrived").touch()
        work = dist.all_reduce(values, async_op=True)
        watchdog.fence()
        return (folder() / "arrived").exists(), work.is_completed(), values.tolist()

    ranks = run(job)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[True, True, [3] * 4]] * 3


@pytest.mark.parametrize("others", ["idle", "leave", "destroy", "unwatched"])
def test_one_rank_may_call_it_alone(run, others):
    def job(rank):
        if rank == 2 or others != "unwatched":
            watchdog.enable()
        dist.init_process_group("nccl" if ones().is_cuda else "gloo")
        warm_up()
        if rank == 2:
            time.sleep(0.5)
            watchdog.fence()
            (folder() / "passed").touch()
        if others == "destroy":  # From 2.32, NCCL waits there for the other ranks of the host.
            dist.destroy_process_group()
        while others != "leave" and not (folder() / "passed").exists():
            time.sleep(0.02)

    assert_healthy(run(job, enable=None, init=None, limit=30))


@pytest.mark.parametrize("slip", ["dtype", "operator"])
def test_it_raises_after_a_mismatch_that_completed_with_wrong_values(run, slip):
    def job(rank):
        warm_up()
        values = ones(dtype=torch.int32 if (rank, slip) == (1, "dtype") else None)
        odd = (rank, slip) == (1, "operator")
        dist.all_reduce(values, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)
        if rank != 0:
            time.sleep(600)
        watchdog.fence()
        os._exit(99)

    assert_verdict(run(job), "MismatchError", suspects=[1], seq=4, tainted=True)


def test_it_raises_for_a_call_that_hangs_and_again_after_that(run):
    def job(rank):
        warm_up()
        watchdog.enable(timeout=1.5)
        time.sleep(600 * rank)
        dist.all_reduce(ones(), async_op=True)
        with pytest.raises(watchdog.StallError):
            watchdog.fence()
        watchdog.fence()

    ranks = run(job, ranks=2)
    says = [at_line(job, "all_reduce")]
    assert_verdict(ranks, "StallError", suspects=[1], seq=4, tainted=False, says=says)


def test_it_raises_for_a_receive_that_hangs_on_a_gpu(run_nccl):
    def job(rank):
        values = ones()
        dist.send(values, 0) if rank else dist.recv(values, 1)
        watchdog.enable(timeout=2)
        time.sleep(600 * rank)
        dist.irecv(values, 1).wait()
        watchdog.fence()
        os._exit(99)

    assert_verdict(run_nccl(job, ranks=2), "StallError", suspects=[1])


@pytest.mark.standin
def test_a_mismatch_on_a_gpu_is_tainted_even_while_it_hangs(run_nccl):
    def job(rank):
        warm_up()
        dist.all_reduce(ones(4 + rank))
        watchdog.fence()
        os._exit(99)

    assert_verdict(run_nccl(job, ranks=2), "MismatchError", tainted=True, says=["can complete"])


def test_with_the_watchdog_off_it_only_synchronises(run):
    def job(rank):
        if on_gpu := ones().is_cuda:
            torch.cuda._sleep(5 * 10**8)
        watchdog.fence()
        return not on_gpu or torch.cuda.current_stream().query()

    (rank,) = run(job, ranks=1, enable=None)
    assert (rank.code, rank.value) == (0, True)
