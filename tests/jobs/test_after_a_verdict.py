"""What a job does while it handles an error, or after that, is not held against it."""

import contextlib
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, ones, warm_up
from harness.order import hang, post, wait_for


def survive_a_mismatch(rank, group=None):
    warm_up(group)
    with pytest.raises(watchdog.MismatchError):
        values = ones()
        dist.broadcast(values, 1, group=group) if rank else dist.all_reduce(values, group=group)
        values.tolist()
        hang()


def test_a_file_made_in_one_quarantine_is_protected_in_the_next(run_nccl):
    def job(rank):
        state = Path(f"state{rank}")
        survive_a_mismatch(rank, dist.new_group())
        state.write_text("interrupted")
        watchdog.lift_quarantine()
        state.write_text("good")
        survive_a_mismatch(rank)
        with pytest.raises(watchdog.MismatchError):
            state.write_text("garbage")
        return state.read_text()

    assert [rank.value for rank in run_nccl(job, ranks=2)] == ["good"] * 2


def test_a_thread_whose_heartbeat_file_is_refused_does_not_end_the_job(run_nccl):
    def job(rank):
        def beat():
            for _ in range(13):
                with contextlib.suppress(OSError):
                    alive.write_text("yes")
                time.sleep(0.5)

        (alive := Path(f"alive{rank}")).write_text("yes")
        survive_a_mismatch(rank)
        (thread := threading.Thread(target=beat)).start()
        thread.join()

    assert_healthy(run_nccl(job, ranks=2))


def test_the_exit_of_a_job_that_has_recovered_waits_for_no_daemon_thread(run_gloo):
    def job(rank):
        def init(name):
            dist.init_process_group("gloo", store=dist.FileStore(name, 2), rank=rank, world_size=2)

        def record():
            with open(f"metrics{rank}", "wb", buffering=0) as file:
                while file.write(bytes(8)):
                    post(f"recording{rank}")
                    time.sleep(0.1)

        init("first")
        survive_a_mismatch(rank)
        dist.destroy_process_group()
        init("second")
        dist.all_reduce(torch.ones(1))
        threading.Thread(target=record, daemon=True).start()
        wait_for(f"recording{rank}")

    assert [rank.code for rank in run_gloo(job, ranks=2, init=None, limit=30)] == [0, 0]
