"""A rank whose script ends with a call still queued waits for its GPU in torch's destructors."""

import time

import pytest
import torch
import torch.distributed as dist

from harness import assert_healthy, check_sum, ones, set_torchs_timeout, warm_up
from harness.order import hang, post, wait_for

pytestmark = pytest.mark.skipif(torch.__version__ < "2.16", reason="older exits do not wait")


@pytest.mark.parametrize("late", ["host", "GPU"])
def test_the_last_call_of_a_finished_rank_waits_for_a_late_one(run_nccl, late):
    def job(rank):
        warm_up()
        if rank == 0:
            dist.all_reduce(ones())
            return post("queued")
        wait_for("queued")
        if rank == 2:
            time.sleep(8) if late == "host" else torch.cuda._sleep(8 * 10**9)
        return check_sum()

    assert_healthy(run_nccl(job))


def test_torchs_timeout_ends_a_finished_rank_whose_last_call_hangs(run_nccl):
    def job(rank):
        set_torchs_timeout(4)
        if rank == 1:
            hang()
        dist.all_reduce(ones())

    quick_end = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000", "TORCH_FR_DUMP_ON_TIMEOUT": "0"}
    assert run_nccl(job, ranks=2, gone=[1], env=quick_end)[0].code not in (None, 0)
