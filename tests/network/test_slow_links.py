"""On Gloo a job ends when one message is late, as it does in torch, and not when a call is long."""

import shutil
import threading
import time
from datetime import timedelta

import cluster
import pytest
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, ones
from harness.order import meet, post, wait_for

pytestmark = [
    pytest.mark.usefixtures("firewall"),
    pytest.mark.skipif(not shutil.which("tc"), reason="needs `tc`, to slow a link down"),
]
MEGABYTE = 1 << 18  # of floats
TIMEOUT = timedelta(seconds=2)


def limit_rate(rate):
    shape = f"tc qdisc add dev eth0 root tbf rate {rate} burst 64kb latency 100ms"
    cluster.command(*shape.split())


def lose_large_packets():
    rules = """add table ip test
        add chain ip test input { type filter hook input priority 0; }
        add rule ip test input ip daddr 10.78.0.0/24 meta length gt 1000 drop
    """
    cluster.command("nft", "-f", "-", input=rules)


@pytest.mark.parametrize("keeper", ["monitor", "timer", "gloo"])
def test_a_collective_may_outlast_the_timeout_while_its_messages_move(run_bare, places, keeper):
    where = places(2)

    def job(rank):
        cluster.move_to(where[rank])
        watchdog.enable(adapter="basic" if keeper == "gloo" else "native")
        dist.init_process_group("gloo")
        group, values = dist.new_group(timeout=TIMEOUT), ones(12 * MEGABYTE)
        limit_rate("20mbit")
        meet("slow")
        began = time.monotonic()
        work = dist.all_reduce(values, group=group, async_op=True)
        if keeper == "timer":
            watchdog.disable()
        work.wait()
        assert time.monotonic() - began > 2 * TIMEOUT.seconds
        assert values[-1] == 2
        assert watchdog.last_report() is None
        meet()

    assert_healthy(run_bare(job, 2))


def test_a_large_collective_on_a_dead_link_ends_after_one_timeout(run_bare, places):
    where = places(3)

    def job(rank):
        cluster.move_to(where[rank])
        cluster.start()
        group, values = dist.new_group(timeout=TIMEOUT), ones(25 * MEGABYTE)
        lose_large_packets()
        meet("lossy")
        began = time.monotonic()
        try:
            dist.all_reduce(values, group=group)
        finally:
            print("in time:", time.monotonic() - began < 2.5 * TIMEOUT.seconds)

    ranks = run_bare(job)
    assert_verdict(ranks, "TransportError")
    assert all("in time: True" in rank.log for rank in ranks)


@pytest.mark.parametrize("source", [1, None])
def test_the_data_of_a_sender_that_has_left_may_take_long_to_arrive(run_bare, places, source):
    where = places(2)

    def job(rank):
        cluster.move_to(where[rank])
        cluster.start()
        values = ones(2000) * rank
        if rank == 0:
            lose_large_packets()
            work = dist.irecv(values, source)
            post("listening")
            wait_for("left")
            threading.Timer(3, cluster.command, ["nft", "flush", "ruleset"]).start()
            work.wait()
            assert values[-1] == 1
            assert watchdog.last_report() is None
        else:
            wait_for("listening")
            dist.send(values, 0)
            dist.destroy_process_group()
            post("left")

    assert_healthy(run_bare(job, 2))
