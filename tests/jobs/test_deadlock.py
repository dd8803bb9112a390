"""Ranks that wait for each other, and cycles that only look final."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, at_line, check_sum, ones, warm_up
from harness.order import hang, meet, wait_for_log

UNBUFFERED = 100_000  # A send of this many floats waits for its receive on every backend.


def connect_ring(rank):
    """NCCL connects a pair at its first transfer, and a rank that waits there cannot raise."""
    for sender in range(3):
        if rank == sender:
            dist.send(ones(), (sender + 1) % 3)
        elif rank == (sender + 1) % 3:
            dist.recv(ones(), sender)
    warm_up()


def two_groups():
    groups = [dist.new_group(group_desc=name) for name in ("data", "tensor")]
    for group in groups:
        check_sum(group)
    return groups


def test_groups_used_in_opposite_orders_are_a_cycle_with_the_lowest_ranks_call(run):
    def job(rank):
        data, tensor = two_groups()
        check_sum(tensor)
        for group in (data, tensor) if rank else (tensor, data):
            check_sum(group)

    says = ["ranks 0-1 wait for each other", "group data", "group tensor"]
    assert_verdict(run(job, 2), "DeadlockError", suspects=[], group="tensor", seq=3, says=says)


def test_a_ring_in_which_everyone_sends_first_is_printed(run):
    def job(rank):
        connect_ring(rank)
        values = ones(UNBUFFERED)
        dist.send(values, (rank + 1) % 3)
        dist.recv(values, (rank - 1) % 3)
        values.cpu()

    says = [
        "rank 0 waits in send for rank 1",
        "rank 2 in send for rank 0",
        at_line(job, "dist.send"),
    ]
    assert_verdict(run(job), "DeadlockError", op="send", seq=2, says=says)


def test_a_receive_against_a_collective_takes_the_ranks_behind_it_along(run):
    def job(rank):
        connect_ring(rank)
        values = ones()
        dist.all_reduce(values) if rank else dist.recv(values, 2)
        values.cpu()

    assert_verdict(run(job), "DeadlockError", op="recv", says=["all_reduce"])


def test_tags_that_differ_are_shown(run_gloo):
    def job(rank):
        dist.recv(ones(), 0, tag=8) if rank else dist.send(ones(), 1, tag=7)

    assert_verdict(run_gloo(job, 2), "DeadlockError", says=["tag 7", "tag 8"])


def test_waiting_on_futures_is_a_cycle_too(run_gloo):
    def job(rank):
        group = two_groups()[rank]
        dist.all_reduce(ones(), group=group, async_op=True).get_future().wait()

    assert_verdict(run_gloo(job, 2, enable={"timeout": 2}), "DeadlockError", group="data")


def test_an_idle_pool_and_a_daemon_thread_do_not_delay_the_proof(run_gloo):
    def job(rank):
        pool = ThreadPoolExecutor()
        pool.submit(int).result()
        threading.Thread(target=hang, daemon=True).start()
        dist.recv(ones(), 1 - rank)

    assert_verdict(run_gloo(job, 2), "DeadlockError")


def test_a_cycle_that_a_thread_may_break_is_a_warning_and_then_ends(run_gloo):
    def job(rank):
        def send_later():
            wait_for_log("seem to wait for each other")
            dist.send(ones(), 1)

        if rank == 0:
            threading.Thread(target=send_later).start()
        dist.recv(ones(), 1 - rank)
        if rank == 1:
            dist.send(ones(), 0)
        warm_up()
        assert watchdog.last_report() is None

    assert_healthy(run_gloo(job, 2))


def test_a_cycle_that_the_thread_never_breaks_raises_at_the_timeout(run_gloo):
    def job(rank):
        over = threading.Event()
        threading.Thread(target=over.wait).start()
        meet("ready")
        began = time.monotonic()
        try:
            dist.recv(ones(), 1 - rank)
        finally:
            print("waited", time.monotonic() - began > 1)
            over.set()

    ranks = run_gloo(job, 2, enable={"timeout": 2})
    assert_verdict(ranks, "DeadlockError")
    assert all("waited True" in rank.log for rank in ranks)


def test_a_daemon_thread_that_has_made_a_collective_may_still_break_a_cycle(run_gloo):
    def job(rank):
        side, ready = dist.new_group(), threading.Event()

        def serve():
            check_sum(side)
            ready.set()
            wait_for_log("seem to wait for each other")
            dist.send(ones(), 1 - rank)

        server = threading.Thread(target=serve, daemon=True)
        server.start()
        ready.wait()
        dist.recv(ones(), 1 - rank)
        server.join()

    assert_healthy(run_gloo(job, 2))


def test_a_cycle_with_a_timed_wait_in_it_is_no_proof(run_gloo):
    def job(rank):
        groups = two_groups()
        first = dist.all_reduce(ones(), group=groups[rank], async_op=True)
        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                first.wait(timedelta(seconds=1.5))
        else:
            first.wait()
        check_sum(groups[1 - rank])
        first.wait()

    assert_healthy(run_gloo(job, 2))
