"""The life of an NCCL communicator: its GPU, its set-up, its splits and its end."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import (
    assert_healthy,
    assert_told,
    assert_verdict,
    at_line,
    check_sum,
    ones,
    own_gpu,
    set_torchs_timeout,
    warm_up,
)
from harness.order import hang, meet, post, wait_for

SOON = {"timeout": 2}
NON_BLOCKING = {"TORCH_NCCL_USE_COMM_NONBLOCKING": "1"}
GPUS = ["0000:10:00.0", "0000:11:00.0"]  # of the stand-in


def init_eagerly():
    meet("start")
    dist.init_process_group("nccl", device_id=own_gpu())


@pytest.mark.parametrize("step", ["first call", "device_id", "split_group"])
def test_a_rank_missing_from_set_up_is_named(run_nccl, step):
    def job(rank):
        def reach(place):
            if place == step:  # The steps before it may take longer than the timeout.
                meet()
                watchdog.enable(**SOON)
                time.sleep(600 * (rank == 1))

        store = dist.FileStore("store", 3)  # Unlike a TCPStore, it does not wait for the ranks.
        device = None if step == "first call" else own_gpu()
        reach("device_id")
        dist.init_process_group("nccl", store=store, rank=rank, world_size=3, device_id=device)
        reach("first call")
        check_sum()
        reach("split_group")
        dist.split_group(split_ranks=[[0, 2], [1]])

    ranks = run_nccl(job, init=None, gone=[1])
    report = assert_told(ranks[::2], run_nccl.folder, suspects=[1])
    assert report["cause"] in ("stalled", "rendezvous")


@pytest.mark.parametrize("late", [False, True])
def test_an_eager_new_group_names_the_rank_outside_it_that_it_waits_for(run_nccl, late):
    def job(rank):
        init_eagerly()
        check_sum()
        watchdog.enable(timeout=2)
        meet()  # A first enable() is slow.
        if rank == 2:
            hang()
        dist.new_group([0, 1])

    ranks = run_nccl(job, enable=None if late else {}, init=None)
    says = [at_line(job, "hang()"), at_line(job, "dist.new_group"), "the ranks outside it"]
    assert_told(ranks, run_nccl.folder, cause="rendezvous", suspects=[2], says=says)


def test_a_rank_outside_that_skips_an_eager_new_group_is_a_deadlock(run_nccl):
    def job(rank):
        init_eagerly()
        check_sum()
        if rank < 2:
            dist.new_group([0, 1])
        check_sum()

    ranks = run_nccl(job, init=None)
    assert_told(ranks, run_nccl.folder, cause="deadlock", says=["the ranks outside it"])


@pytest.mark.parametrize("late", [None, 0, 3])
def test_ranks_may_split_into_different_groups_in_one_call(run_nccl, late):
    def job(rank):
        if rank != late:
            watchdog.enable()
        init_eagerly()
        dist.new_group([0, 1])
        watchdog.enable()
        time.sleep(1.5 * (rank == 3))
        warm_up(dist.new_group([0, 1] if rank < 2 else [2, 3]))

    assert_healthy(run_nccl(job, ranks=4, enable=None, init=None))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_a_rank_that_waits_for_a_non_blocking_communicator_raises(run_nccl, eager, call):
    def job(rank):
        init_eagerly() if eager else dist.init_process_group("nccl")
        meet()
        watchdog.enable(**SOON)
        time.sleep(600 * (rank == 1))
        check_sum() if call == "all_reduce" else dist.recv(ones(), 1)

    ranks = run_nccl(job, ranks=2, init=None, env=NON_BLOCKING)
    assert [(rank.code, rank.report and rank.report["suspects"]) for rank in ranks] == [
        (1, [1])
    ] * 2


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_late_first_barrier_is_healthy_for_as_long_as_torch_lets_it_be(run_nccl, non_blocking):
    def job(rank):
        init_eagerly()
        set_torchs_timeout(1.5, after=dist.new_group())
        time.sleep(3 * rank)
        dist.barrier()  # NCCL connects the ranks only now.
        time.sleep(1.5)
        check_sum()

    # On its own, nccl2 counts that time against the call.
    enable = {"timeout": 60} if non_blocking or run_nccl.backend.is_nccl2 else {}
    env = NON_BLOCKING if non_blocking else {}
    assert_healthy(run_nccl(job, ranks=2, enable=enable, init=None, env=env))


@pytest.mark.standin
def test_a_communicator_that_is_made_after_the_verdict_does_not_hold_up_the_exit(run_nccl):
    def job(rank):
        try:
            dist.recv(ones(2), 0) if rank else dist.send(ones(300_000), 1)
            hang()
        finally:
            torch.cuda.synchronize()  # Returns only if its kernel has been aborted too.

    ranks = run_nccl(job, ranks=2, env={"REAL_NCCL_SLOW_INIT": "1"})
    assert_verdict(ranks, "MismatchError", tainted=True)


@pytest.mark.standin
@pytest.mark.parametrize("how", ["set_device", "device_id", "LOCAL_RANK"])
def test_two_ranks_on_one_gpu_are_named(run_nccl, how):
    if how != "device_id" and run_nccl.backend.is_nccl2 and torch.__version__ < "2.15":
        pytest.skip("this nccl2 does not tell which GPU it chooses")

    def job(rank):
        torch.cuda.set_device(min(rank, 1))
        if how == "LOCAL_RANK":
            os.environ["LOCAL_RANK"] = str(min(rank, 1))
        init_eagerly() if how == "device_id" else dist.init_process_group("nccl")
        check_sum()

    ranks = run_nccl(job, init=None)
    says = ["same GPU", "set_device", f"rank 0 on {GPUS[0]}", GPUS[1]]
    # nccl2 takes the GPU from LOCAL_RANK, so it is rank 2's tensor that is on the wrong one.
    suspects = [2] if how == "set_device" and run_nccl.backend.is_nccl2 else [1, 2]
    assert_told(ranks, run_nccl.folder, cause="rendezvous", suspects=suspects, clues=[], says=says)


@pytest.mark.standin
def test_a_call_on_a_current_device_that_was_never_set_is_named(run_nccl):
    def job(rank):
        check_sum()
        torch.cuda.set_device(0)
        check_sum(None)

    ranks = run_nccl(job, ranks=2)
    says = [at_line(job, "check_sum(None)"), "set_device", *GPUS]
    assert_told(ranks, run_nccl.folder, cause="rendezvous", suspects=[1], seq=2, says=says)


@pytest.mark.standin
def test_a_job_may_catch_a_refused_gpu_or_move_all_its_ranks_to_other_ones(run_nccl):
    refuses = run_nccl.backend.is_nccl2

    def job(rank):
        check_sum()
        own = own_gpu()
        time.sleep(1.5 * rank)
        if not refuses:
            torch.cuda.set_device(rank + 2)
        elif rank == 1:
            with pytest.raises(RuntimeError, match=r"Expected tensor on|bound to device"):
                dist.all_reduce(torch.ones(4).to("cuda:0"))
        check_sum()
        torch.cuda.set_device(own)
        warm_up()
        watchdog.fence()

    assert_healthy(run_nccl(job, ranks=2))


@pytest.mark.standin
def test_calls_that_are_refused_for_their_gpu_leave_no_trace(run_nccl):
    if not run_nccl.backend.is_nccl2:
        pytest.skip("the older backend refuses no GPU")

    def job(rank):
        check_sum()
        for _ in range(10):
            if rank == 1:
                time.sleep(0.2)
                with pytest.raises(RuntimeError, match=r"Expected tensor on|bound to device"):
                    dist.all_reduce(torch.ones(1).to("cuda:0"))
            check_sum()
        dist.destroy_process_group()

    assert_healthy(run_nccl(job, ranks=2))


def test_a_group_is_destroyed_with_a_refused_call_behind_a_late_one(run_nccl):
    def job(rank):
        check_sum()
        time.sleep(1.5 * rank)
        dist.all_reduce(ones(), async_op=True).wait()
        if rank == 0:
            with pytest.raises((RuntimeError, ValueError)):
                dist.all_gather_into_tensor(ones(3), ones(4))
        dist.destroy_process_group()

    assert_healthy(run_nccl(job, ranks=2))


@pytest.mark.parametrize("blocking_wait", ["0", "1"])
def test_nccl2_may_be_destroyed_with_spare_receives(run_nccl, blocking_wait):
    if not run_nccl.backend.is_nccl2:
        pytest.skip("the older backend ends such a job")

    def job(rank):
        for sender in range(2):
            dist.send(ones(), 1 - rank) if rank == sender else dist.recv(ones(), 1 - rank)
        set_torchs_timeout(2)
        dist.irecv(ones(), 1 - rank)
        dist.destroy_process_group()

    ranks = run_nccl(job, ranks=2, env={"TORCH_NCCL_BLOCKING_WAIT": blocking_wait})
    assert [(rank.code, rank.error) for rank in ranks] == [(0, None)] * 2


def test_a_subgroup_that_one_rank_has_destroyed_fails_and_spares_the_rest(run_nccl):
    def job(rank):
        group = dist.new_group()
        check_sum(group)
        check_sum()
        if rank == 1:
            dist.destroy_process_group(group)
        else:
            with pytest.raises(watchdog.PeerError, match="rank 1 destroyed the group"):
                check_sum(group)
            watchdog.lift_quarantine()
        warm_up()

    assert_healthy(run_nccl(job, ranks=2))


def test_a_rank_that_destroys_a_group_with_a_stuck_call_raises(run_nccl):
    def job(rank):
        set_torchs_timeout(2)
        time.sleep(600 * rank)
        dist.all_reduce(ones(), async_op=True).wait()
        dist.destroy_process_group()
        os._exit(99)

    assert_verdict(run_nccl(job, ranks=2), "StallError", suspects=[1], seq=2)


def test_the_survivors_of_a_dead_rank_can_destroy_its_other_groups(run_nccl):
    def job(rank):
        for group in [dist.new_group() for _ in range(3)]:
            check_sum(group)
        check_sum()
        meet()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(watchdog.PeerError):
            check_sum()
        dist.destroy_process_group()

    assert_healthy(run_nccl(job)[::2])


@pytest.mark.parametrize("how", ["variable", "option", "not at all"])
def test_groups_that_share_their_resources_fail_together(run_nccl, how):
    def job(rank):
        options = dist.ProcessGroupNCCL.Options()
        if how == "option":
            options.config.split_share = 1
        dist.init_process_group("nccl", device_id=own_gpu(), pg_options=options)
        pair = dist.new_group([0, 1])
        warm_up()
        if rank < 2:
            with pytest.raises(watchdog.MismatchError):
                dist.all_reduce(values := ones(4 + rank), group=pair)
                values.tolist()
                hang()
            watchdog.lift_quarantine()
            post("failed")
        wait_for("failed")
        check_sum()

    env = {"NCCL_COMM_SPLIT_SHARE_RESOURCES": "1"} if how == "variable" else {}
    ranks = run_nccl(job, init=None, env=env)
    if how == "not at all":
        assert_healthy(ranks)
    else:
        assert_verdict(ranks, "MismatchError", says=["share their resources"])
