"""Without a timeout of ours, torch's deadlines decide."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, ones, warm_up
from harness.order import hang, meet, post, wait_for, wait_for_log

SHORT = timedelta(seconds=1.5)


def by_new_group():
    group = dist.new_group(timeout=SHORT)
    return lambda: check_sum(group)


def by_set_pg_timeout():
    _set_pg_timeout(SHORT)
    return check_sum


def by_the_ops_options():
    options = dist.AllreduceOptions()
    options.timeout = SHORT
    return lambda: dist.group.WORLD.allreduce([ones()], options).wait()


def for_a_receive():
    group = dist.new_group(timeout=SHORT)
    return lambda: dist.recv(ones(), 1, group)


def assert_raises_at_torchs_time(run, shorten):
    def job(rank):
        warm_up()
        call = globals()[shorten]()
        began = time.monotonic()
        try:
            hang() if rank else call()
        finally:
            print("in time:", SHORT.total_seconds() <= time.monotonic() - began < 15)

    ranks = run(job, 2)
    assert_verdict(ranks, "StallError", suspects=[1])
    assert "in time: True" in ranks[0].log


def test_we_speak_first_at_the_groups_present_timeout(run):
    assert_raises_at_torchs_time(run, "by_set_pg_timeout")


@pytest.mark.parametrize("shorten", ["by_new_group", "by_the_ops_options", "for_a_receive"])
def test_we_speak_first_wherever_gloo_has_a_deadline(run_gloo, shorten):
    assert_raises_at_torchs_time(run_gloo, shorten)


def test_a_timeout_that_was_lengthened_is_honoured(run_gloo):
    def job(rank):
        group = dist.new_group(timeout=SHORT)
        options = dist.AllreduceOptions()
        options.timeout = timedelta(minutes=5)
        time.sleep(2 * rank)
        group.allreduce([ones()], options).wait()
        _set_pg_timeout(timedelta(minutes=5), group)
        time.sleep(2 * rank)
        check_sum(group)

    assert_healthy(run_gloo(job, 2))


def test_a_receive_keeps_its_groups_first_timeout_after_a_late_enable(run_gloo):
    def job(rank):
        _set_pg_timeout(timedelta(seconds=0.3))
        watchdog.enable()
        time.sleep(2 * rank)
        (dist.send if rank else dist.recv)(ones(), 1 - rank)

    assert_healthy(run_gloo(job, 2, enable=None))


def test_our_timeout_holds_where_it_is_longer_than_torchs(run):
    def job(rank):
        warm_up()
        _set_pg_timeout(timedelta(seconds=0.5))
        time.sleep(2 * rank)
        warm_up()
        _set_pg_timeout(timedelta(seconds=60))  # It also limits torch's own abort at exit.

    assert_healthy(run(job, 2, enable={"timeout": 60}))


def test_time_in_a_queue_does_not_count_where_gloo_would_not_count_it(run_gloo):
    def job(rank):
        group = dist.new_group(timeout=timedelta(seconds=2))
        works = []
        for _ in range(12):
            time.sleep(0.25 * rank)
            works.append(dist.all_reduce(ones(), group=group, async_op=True))
        assert all(work.wait() for work in works)

    assert_healthy(run_gloo(job, 2))


def test_a_wait_with_its_own_timeout_raises_torchs_error_and_the_call_goes_on(run_gloo):
    def job(rank):
        if rank == 1:
            wait_for("gave up")
        values = ones()
        work = dist.all_reduce(values, async_op=True)
        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out") as caught:
                work.wait(timedelta(seconds=0.3))
            assert not isinstance(caught.value, watchdog.HangError)
            post("gave up")
        work.wait()
        assert values.tolist() == [2] * 4

    assert_healthy(run_gloo(job, 2))


def test_monitored_barrier_keeps_torchs_text(run_gloo):
    def job(rank):
        dist.monitored_barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
                dist.monitored_barrier(timeout=timedelta(seconds=0.5))
        meet()

    assert_healthy(run_gloo(job, 2))


def test_a_slow_loader_is_only_a_warning(run_gloo):
    def job(rank):
        def collate(batch):
            wait_for_log("in a DataLoader", 3)
            return batch

        _set_pg_timeout(timedelta(seconds=0.5))
        return list(torch.utils.data.DataLoader([7], collate_fn=collate))

    assert_healthy(run_gloo(job, 1, enable={"warn_after": 0.3}))
