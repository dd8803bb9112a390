"""Jobs that stock Gloo lets finish although a call fails or is late. So must we, by default."""

import os
import resource
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, group_with_timeout, ones
from harness.order import hang, post, wait_for, wait_for_log


def test_destroy_does_not_wait_for_a_call_on_a_group_that_is_still_held(run_gloo):
    def job(rank):
        sys.kept = dist.new_group()
        if rank == 0:
            dist.all_reduce(ones(), group=sys.kept, async_op=True)
        check_sum()
        dist.destroy_process_group()
        print(f"rank {rank} is past it")
        wait_for_log(f"rank {1 - rank} is past it")
        del sys.kept

    assert_healthy(run_gloo(job, 2))


def test_a_call_that_nobody_waits_for_keeps_its_timeout_error_to_itself(run_gloo):
    def job(rank):
        group = group_with_timeout(1)
        work = dist.broadcast(ones(), 0, group=group, async_op=True) if rank == 1 else None
        wait_for_log("Full report")
        for _ in range(10):
            time.sleep(0.15)
            check_sum()
        if work is not None:
            with pytest.raises(watchdog.StallError):
                work.wait()

    assert_healthy(run_gloo(job, 2))


@pytest.mark.parametrize("op", ["barrier", "gather"])
def test_an_arrival_starts_gloos_timeout_again_where_it_does_in_torch(run_gloo, op):
    """The root of a gather waits for each rank in turn. In a barrier, rank 0 waits for the last."""

    def job(rank):
        group = group_with_timeout(5)
        if op == "barrier":
            hang() if rank == 2 else time.sleep(3 * rank)
            began = time.monotonic()
            try:
                dist.barrier(group)
            finally:
                print("in time:", time.monotonic() - began < 7.9)
        else:
            time.sleep(3 * rank)
            dist.gather(ones(), [ones() for _ in range(3)] if rank == 0 else None, 0, group)
        check_sum()

    ranks = run_gloo(job)
    if op == "barrier":
        assert_verdict(ranks, "StallError", suspects=[2])
        assert "in time: True" in ranks[0].log
    else:
        assert_healthy(ranks)


def test_a_job_may_go_on_catching_a_groups_timeout(run_gloo):
    def job(rank):
        group = group_with_timeout(0.5)
        for _ in range(7 if rank == 0 else 0):
            with pytest.raises(watchdog.StallError):
                dist.all_reduce(ones(), group=group)
            time.sleep(1)
        print(f"rank {rank} is through")
        wait_for_log("rank 0 is through")
        check_sum()

    assert_healthy(run_gloo(job, 2))


def test_a_shorter_timeout_spares_the_calls_in_flight(run_gloo):
    def job(rank):
        time.sleep(2.5 * rank)
        work = dist.all_reduce(ones(), async_op=True)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1.5))
        transfer = dist.isend(ones(), 1) if rank == 0 else dist.irecv(ones(), 0)
        work.wait()
        transfer.wait()

    assert_healthy(run_gloo(job, 2))


def test_an_error_of_the_callers_own_passes_and_later_faults_are_still_named(run_gloo):
    def job(rank):
        with pytest.raises(RuntimeError, match="Invalid scalar type"):
            dist.all_reduce(ones(dtype=torch.int16))
        check_sum()
        if rank == 1:
            wait_for_log("rank 0 goes on")
            os._exit(0)
        print("rank 0 goes on")
        check_sum()

    assert_verdict(run_gloo(job, 2)[:1], "PeerError", cause="lost", suspects=[1])


@pytest.mark.whole_exit
def test_a_destructor_may_make_the_last_call(run_gloo):
    def job(rank):
        class Logger:
            def __del__(self, group=dist.group.WORLD, sleep=time.sleep):
                sleep(0.3)
                group.barrier().wait()

        if rank == 0:
            sys.last_type = Logger()  # Python drops this as it shuts down.
        else:
            dist.barrier()

    assert_healthy(run_gloo(job, 2))


def test_the_threads_of_a_crashed_rank_still_time_out(run_gloo):
    def job(rank):
        group = group_with_timeout(2)
        if rank == 1:
            hang()
        threading.Thread(target=dist.barrier, args=(group,)).start()
        time.sleep(0.3)
        raise ValueError("bad batch")

    assert run_gloo(job, 2, gone=[1])[0].code == 1


def test_torch_still_times_out_when_no_thread_can_be_started(run_gloo):
    def job(rank):
        group = group_with_timeout(1.5)
        if rank == 1:
            hang()
        if os.getuid() == 0:
            os.setuid(65534)  # Root is exempt from the limit.
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        try:
            dist.barrier(group)
        except RuntimeError:
            os._exit(7)

    assert run_gloo(job, 2, gone=[1])[0].code == 7


def test_a_transfer_keeps_the_timeout_that_its_group_was_made_with(run_gloo):
    def job(rank):
        group = group_with_timeout(0.5)
        time.sleep(2 * rank)
        dist.send(ones(), 0, group) if rank else dist.recv(ones(), 1, group)

    assert_healthy(run_gloo(job, 2))


def test_a_job_that_has_caught_an_error_gets_no_second_one_while_it_saves(run_gloo):
    def job(rank):
        probe = dist.new_group()
        check_sum(probe)
        if rank == 2:
            return
        with pytest.raises(RuntimeError):
            dist.monitored_barrier(probe, timedelta(seconds=3))
        time.sleep(3)

    assert_healthy(run_gloo(job))


def test_a_call_has_no_deadline_while_callbacks_hold_gloos_threads(run_gloo):
    def job(rank):
        group = group_with_timeout(1.5)
        wait_for("queued") if rank else None
        works = [dist.all_reduce(ones(), group=group, async_op=True) for _ in range(2)]
        held = [work.get_future().then(lambda _: wait_for("rested")) for work in works * (1 - rank)]
        post("queued")
        threading.Timer(3, post, ["rested"]).start()
        wait_for("rested") if rank else None
        check_sum(group)
        torch.futures.wait_all(held)

    assert_healthy(run_gloo(job, 2))


@pytest.mark.parametrize("other_thread", [False, True], ids=["proved", "timed_out"])
def test_of_two_ranks_that_wait_for_each_other_the_later_keeps_its_connections(
    run_gloo, other_thread
):
    def job(rank):
        group = dist.new_group(timeout=timedelta(seconds=4))
        if other_thread:
            threading.Thread(target=hang, daemon=True).start()
        check_sum()
        if rank == 0:
            threading.Timer(0.4, post, ["late"]).start()
        if rank < 2:
            wait_for("late") if rank else None
            with pytest.raises(watchdog.DeadlockError):
                dist.recv(ones(), 1 - rank, group)
            post(f"caught{rank}")
        wait_for("caught0", "caught1")
        value = ones() * rank
        if rank > 0:
            (dist.send if rank == 1 else dist.recv)(value, 3 - rank, group)
        return value[0].item()

    assert [rank.value for rank in run_gloo(job)] == [0, 1, 1]
