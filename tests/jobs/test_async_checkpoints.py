"""A fault in training does not cost the asynchronous checkpoint that is being written."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from harness import check_sum, ones, warm_up
from harness.order import hang, post, wait_for, wait_until_blocked

pytestmark = pytest.mark.preload("torch.distributed.checkpoint")


class SlowPlanner(dcp.DefaultSavePlanner):
    """Takes 8 s on rank 1, for which rank 0 then waits in a collective."""

    def resolve_data(self, item):
        post(f"saving{dist.get_rank()}")
        time.sleep(0.4 * dist.get_rank())
        return super().resolve_data(item)


def state_of(rank, value):
    return {f"{rank}.{number}": torch.full([4096], value) for number in range(20)}


@pytest.mark.parametrize("fault", ["mismatch", "crashed"])
def test_a_rank_that_waits_for_a_slower_writer_finishes_the_checkpoint(run, fault):
    def job(rank):
        group = dist.new_group(backend="gloo")
        warm_up()
        # Without copying ahead, the file grows between the planner's pauses, as on a slow disk.
        writer = dcp.FileSystemWriter("last", per_thread_copy_ahead=0)
        dcp.async_save(
            state_of(rank, 1.0), storage_writer=writer, planner=SlowPlanner(), process_group=group
        )
        wait_for("saving0", "saving1")
        wait_until_blocked(0)
        if rank == 0:
            check_sum()
        elif fault == "crashed":
            raise KeyError("label")
        else:
            dist.broadcast(values := ones(), 1)
            values.tolist()
        hang()

    assert run(job, ranks=2)[0].report["cause"] == fault
    loaded = state_of(0, 0.0) | state_of(1, 0.0)
    dcp.load(loaded, checkpoint_id=run.folder / "last", no_dist=True)
    assert all(each.eq(1).all() for each in loaded.values())
