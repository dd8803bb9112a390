"""shrink_group, in a healthy job and after a verdict."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, ones, own_gpu, ranks_heard, warm_up
from harness.order import meet, post, wait_for, wait_until

pytestmark = pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="needs shrink_group")

DEFAULT, ABORT = 0, 1
BOTH_FLAGS = pytest.mark.parametrize("flags", [DEFAULT, ABORT])
BOTH_GROUPS = pytest.mark.parametrize("is_subgroup", [False, True])


def start(is_subgroup):
    """Torch can use a shrunk group only if that has a device_id."""
    dist.init_process_group("nccl", device_id=own_gpu())
    group = dist.new_group() if is_subgroup else None
    warm_up(group)
    torch.cuda.synchronize()
    wait_until(lambda: ranks_heard() == 3)
    meet("warm")  # No rank may die or abort while another is still in its last call.
    return group


def disagree(group):
    check_sum(group)
    values = ones(4 + group.rank())
    dist.all_reduce(values, group=group)
    watchdog.fence()


@BOTH_FLAGS
@BOTH_GROUPS
def test_a_shrunk_group_is_watched(run_nccl, is_subgroup, flags):
    excluded = 0 if flags == ABORT else 1  # Rank 0 must not destroy the store.

    def job(rank):
        group = start(is_subgroup)
        if rank == excluded:
            if flags == DEFAULT:  # The others destroy the old group, which may wait for this rank.
                dist.destroy_process_group(group)
            wait_for("over")
            os._exit(0)
        try:
            disagree(dist.shrink_group([excluded], group, flags))
        finally:
            post("over")

    ranks = run_nccl(job, init=None)
    del ranks[excluded]
    assert_verdict(ranks, "MismatchError", seq=2)


@BOTH_FLAGS
@BOTH_GROUPS
def test_the_survivors_of_a_peer_error_can_shrink_and_go_on(run_nccl, is_subgroup, flags):
    def job(rank):
        group = start(is_subgroup)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(watchdog.PeerError):
            check_sum(group)
        disagree(dist.shrink_group([1], group, flags))

    first, _, last = run_nccl(job, init=None)
    assert_verdict([first, last], "MismatchError", seq=2)


def test_a_job_that_shrinks_by_itself_when_a_peer_dies_is_left_to_do_so(run_nccl):
    def job(rank):
        start(is_subgroup=False)
        if rank == 1:
            post("dying")
            os.kill(os.getpid(), signal.SIGKILL)
        wait_for("dying")
        check_sum(dist.shrink_group([1], None, ABORT))
        dist.destroy_process_group()

    first, _, last = run_nccl(job, init=None)
    assert_healthy([first, last])
