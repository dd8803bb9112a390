"""Ranks that make calls which do not fit each other."""

import torch.distributed as dist

from harness import assert_verdict, at_line, ones, warm_up


def test_another_op_is_named_with_each_sides_line(run):
    def job(rank):
        warm_up()
        values = ones()
        if rank == 1:
            dist.broadcast(values, src=0)
        else:
            dist.all_reduce(values)
        values.tolist()
        warm_up()

    lines = [at_line(job, "dist.broadcast"), at_line(job, "dist.all_reduce")]
    assert_verdict(run(job), "MismatchError", suspects=[1], seq=4, op="all_reduce", says=lines)
