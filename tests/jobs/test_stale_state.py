"""What the watchdog has forgotten, or has not seen, is no evidence."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, check_sum, folder, ones, warm_up
from harness.order import meet, post, wait_for


def enable_anew():
    watchdog.disable()
    watchdog.enable()


@pytest.mark.parametrize("who", [0, 1])
def test_an_old_verdict_does_not_come_back(run_gloo, who):
    def job(rank):
        side = dist.new_group()
        with pytest.raises(watchdog.MismatchError):
            dist.all_reduce(ones(), group=side) if rank else dist.barrier(side)
        dist.destroy_process_group(side)
        meet()
        if rank == who:
            enable_anew()
        for _ in range(8):
            time.sleep(0.2)
            check_sum()

    assert_healthy(run_gloo(job))


def test_a_group_that_is_remade_is_not_taken_for_the_old_one(run_gloo):
    def job(rank):
        group = dist.new_group([0, 1], use_local_synchronization=True)
        warm_up(group)
        dist.destroy_process_group(group)
        dist.new_group([0, 1])  # Or the next one would find stale keys in the store.
        group = dist.new_group([0, 1], use_local_synchronization=True)
        if rank == 1:
            enable_anew()
        for _ in range(4):
            time.sleep(0.4 * (1 - rank))
            dist.broadcast(ones(), 0, group=group)

    assert_healthy(run_gloo(job, 2))


def test_a_rank_may_be_many_groups_ahead(run_gloo):
    def job(rank):
        class SlowStore(dist.Store):
            def get(self, key):
                if is_slow and rank == 0 and threading.current_thread().name == "MainThread":
                    wait_for("ahead")
                    time.sleep(is_slow.pop())
                return inner.get(key)

        inner, is_slow = dist.FileStore(str(folder() / "store"), 3), []
        for name in ("set", "add", "wait", "check", "compare_set", "delete_key", "num_keys"):
            setattr(SlowStore, name, lambda _, *rest, name=name: getattr(inner, name)(*rest))
        store = SlowStore()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
        check_sum()
        is_slow.append(1.5)
        dist.new_group([0, 1])
        for _ in range(40):
            dist.new_group([2])
        post("ahead") if rank == 2 else None
        check_sum()

    assert_healthy(run_gloo(job, init=None))


def test_empty_reductions_may_differ_in_dtype(run):
    def job(rank):
        dist.all_reduce(ones(0, dtype=torch.int64 if rank else torch.float32))
        check_sum()
        watchdog.fence()

    assert_healthy(run(job))
