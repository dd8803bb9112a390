"""Whom a verdict touches, and what becomes of ranks that catch it."""

import contextlib
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, ones, warm_up
from harness.order import hang, meet, post, wait_for


def mismatch(rank, group=None):
    dist.all_reduce(ones(), group=group) if rank else dist.broadcast(ones(), 0, group=group)
    check_sum(group)


def test_ranks_outside_the_chain_are_untouched(run):
    def job(rank):
        pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        warm_up(pair)
        meet("warm")
        watchdog.enable(timeout=2)
        if rank < 2:
            try:
                hang() if rank else check_sum(pair)
            finally:
                post(rank)
        wait_for(0, 1)
        time.sleep(1.2)  # A signal would come in this time.
        warm_up(pair)
        assert watchdog.last_report() is None

    ranks = run(job, 4)
    report = assert_verdict(ranks[:2], "StallError", suspects=[1])
    assert_healthy(ranks[2:])
    assert [each["rank"] for each in report["ranks"]] == [0, 1, 2, 3]


def test_a_failed_group_raises_until_it_is_destroyed_and_others_still_work(run):
    def job(rank):
        group = dist.new_group()
        warm_up(group)
        check_sum()
        with pytest.raises(watchdog.MismatchError) as first:
            mismatch(rank, group)
        with pytest.raises(watchdog.MismatchError) as again:
            dist.barrier(group)
        assert again.value.report == first.value.report == watchdog.last_report()
        watchdog.lift_quarantine()
        check_sum()
        dist.destroy_process_group(group)
        warm_up(dist.new_group())

    assert_healthy(run(job, 2))


def test_a_rank_that_swallows_the_error_exits_and_one_that_handles_it_is_left_alone(run_gloo):
    def job(rank):
        warm_up()
        watchdog.enable(timeout=1.5)
        while rank == 1:
            with contextlib.suppress(Exception):
                check_sum()
        while rank == 2:
            with contextlib.suppress(Exception):
                hang()
        if rank == 3:  # It dies of the error, but Python waits for its thread.
            threading.Thread(target=hang).start()
            check_sum()
        try:
            check_sum()
        except watchdog.StallError:
            time.sleep(10.5)
            return "saved"

    handler, *swallowers = run_gloo(job, 4)
    assert (handler.code, handler.value) == (0, "saved")
    for rank in swallowers:
        assert rank.code == 75
        assert "watchdog.StallError: rank 2 is stuck" in rank.log


def test_a_stalled_rank_that_handles_its_interruption_is_left_alone(run_gloo):
    def job(rank):
        warm_up()
        watchdog.enable(timeout=1.5)
        with pytest.raises(watchdog.StallError):
            hang() if rank else check_sum()
        time.sleep(6.5)  # The last resort reads its stack from the fifth second on.

    spoil_freed_memory = {"GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}
    assert_healthy(run_gloo(job, 2, env=spoil_freed_memory))


def test_a_job_that_survives_gloos_timeout_survives_ours(run_gloo):
    def job(rank):
        probe = dist.new_group(timeout=timedelta(seconds=1.5))
        if rank == 0:
            with pytest.raises(RuntimeError, match="rank 1 is stuck"):
                dist.barrier(probe)
            post("gave up")
        wait_for("gave up")
        time.sleep(1.2)  # A signal would come in this time.
        warm_up()

    assert_healthy(run_gloo(job, 2))
