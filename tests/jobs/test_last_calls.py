"""A mismatch in a job's last calls fails the job, and a healthy job ends as it would have."""

import atexit
import multiprocessing
import os
import signal
import sys

import pytest
import torch.distributed as dist

import watchdog
from harness import (
    assert_healthy,
    assert_silent,
    assert_verdict,
    folder,
    ones,
    ranks_heard,
    warm_up,
)
from harness.order import hang, meet, post, wait_for, wait_until

HEADLINE = "watchdog.MismatchError: rank 0 called all_reduce(float32[4], SUM) where rank 1 called"


def mismatch(rank):
    """Makes calls that differ, and that the backend completes with wrong values."""
    wait_until(lambda: ranks_heard() == 2)
    warm_up()  # A rank that is still setting up NCCL's communicator cannot raise.
    values = ones()
    meet("heard")
    dist.all_reduce(values, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    values.tolist()


def test_destroy_process_group_raises(run):
    def job(rank):
        mismatch(rank)
        dist.destroy_process_group()
        os._exit(0)

    assert_verdict(run(job, 2), "MismatchError", seq=4, tainted=True)


def test_a_script_that_just_ends_fails_and_still_runs_its_exit_hooks(run):
    def job(rank):
        def clean_up():
            if (child := os.fork()) == 0:
                os._exit(0)
            print("cleaned up with status", os.waitpid(child, 0)[1])

        atexit.register(clean_up)
        mismatch(rank)
        sys.exit(0)

    for rank in run(job, 2):
        # On a busy machine, the verdict may find the rank before its script has ended.
        assert rank.code == (1 if rank.report else 75)
        assert HEADLINE in rank.log
        assert "cleaned up with status 0" in rank.log


def test_calls_in_an_exit_hook_are_compared_too(run_gloo):
    def job(rank):
        atexit.register(dist.destroy_process_group)
        atexit.register(mismatch, rank)

    ranks = run_gloo(job, 2)
    assert [rank.code for rank in ranks] == [75, 75]
    assert all(HEADLINE in rank.log for rank in ranks)


@pytest.mark.parametrize("is_from_before", [False, True], ids=["after enable", "before enable"])
def test_a_mismatch_that_raises_inside_an_exit_hook_fails_the_job(run_gloo, is_from_before):
    def job(rank):
        def last_words():
            mismatch(rank)
            hang()

        atexit.register(last_words)
        watchdog.enable()

    ranks = run_gloo(job, 2, enable=None if is_from_before else {})
    assert [rank.code for rank in ranks] == [75, 75]
    assert all(HEADLINE in rank.log for rank in ranks)


def test_an_exit_hooks_error_is_printed_if_the_job_has_no_unraisablehook(run_gloo):
    def job(rank):
        atexit.register(int, "no number")
        delattr(sys, "unraisablehook") if rank else setattr(sys, "unraisablehook", None)

    for rank in run_gloo(job, 2):
        assert rank.code == 0
        assert "ValueError: invalid literal" in rank.log


def test_children_of_multiprocessing_fail(run_gloo):
    def job(_):
        def rank_main(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            dist.init_process_group("gloo")
            mismatch(rank)

        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=rank_main, args=(rank,)) for rank in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        return [child.exitcode for child in children]

    (parent,) = run_gloo(job, 1, init=None)
    assert set(parent.value) <= {1, 75}
    assert parent.log.count(HEADLINE) == 2


def test_under_warn_it_is_logged_and_the_job_ends_well(run_gloo):
    def job(rank):
        mismatch(rank)
        dist.destroy_process_group()

    ranks = run_gloo(job, 2, enable={"action": "warn"})
    assert_healthy(ranks)
    assert "all_reduce(float32[4], MAX)" in ranks[0].log + ranks[1].log


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_no_rank_waits_for_another_to_leave(run_gloo, order):
    def job(rank):
        warm_up()
        wait_for(*(f"left{earlier}" for earlier in order[: order.index(rank)]))
        dist.destroy_process_group()
        post(f"left{rank}")

    assert_silent(run_gloo(job))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_others_leave_well_without_their_coordinator(run_gloo, how):
    def job(rank):
        wait_until(lambda: ranks_heard() == 3)
        warm_up()
        (folder() / f"pid{rank}").write_text(str(os.getpid()))
        meet()
        if rank == 1:
            os.kill(int((folder() / "pid0").read_text()), how)
            post("gone")
        wait_for("gone" if rank else "never")
        dist.destroy_process_group()

    assert_silent(run_gloo(job, gone=[0])[1:])


def test_a_rank_without_the_watchdog_is_not_waited_for(run_gloo):
    def job(rank):
        if rank < 2:
            watchdog.enable()
        dist.init_process_group("gloo")
        warm_up()
        if rank == 2:
            wait_for("left0", "left1")
        dist.destroy_process_group()
        post(f"left{rank}")

    assert_healthy(run_gloo(job, enable=None, init=None))
