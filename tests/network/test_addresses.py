"""Where the channel listens, and whom it lets in."""

import os
import subprocess
import time

import cluster
import pytest
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, free_port, warm_up
from harness.order import meet, post, wait_for, wait_until


def listening_addresses():
    """Of this process's TCP sockets, with their ports."""
    table = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
    return {line.split()[3] for line in table.splitlines() if f"pid={os.getpid()}," in line}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MASTER_ADDR": "localhost"}, "127.0.0.1"),
        ({"LOCAL_WORLD_SIZE": "2"}, "127.0.0.1"),
        ({"SLURM_STEP_TASKS_PER_NODE": "2"}, "127.0.0.1"),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, cluster.channel_address(0)),
    ],
    ids=["a store on loopback", "torchrun", "srun", "srun on two hosts"],
)
def test_it_listens_on_loopback_only_for_a_job_on_one_host(run_bare, places, variables, expected):
    (place,) = places(1)

    def job(rank):
        cluster.move_to(place)
        os.environ.update(variables)
        dist.init_process_group("gloo")
        before = listening_addresses()
        watchdog.enable()
        wait_until(cluster.is_linked)
        own = [address.rpartition(":")[0] for address in listening_addresses() - before]
        meet()
        return own

    assert [rank.value for rank in run_bare(job, 2)] == [[expected]] * 2


@pytest.mark.parametrize("name", ["localhost", "host0"])
def test_hosts_link_up_though_the_first_knows_itself_by_loopback(run_bare, places, name):
    where = places(2)

    def job(rank):
        cluster.move_to(where[rank])
        if rank == 0:
            os.environ["MASTER_ADDR"] = name
            with open(where[0][1], "w") as names:  # Its /etc/hosts, as Debian writes it.
                names.write("127.0.0.1 localhost\n127.0.1.1 host0\n10.77.0.2 host1\n")
        else:
            time.sleep(1.5)  # Rank 0 has then already opened its channel, to see who is missing.
        # The channel would follow GLOO_SOCKET_IFNAME, so only Gloo may see it.
        os.putenv("GLOO_SOCKET_IFNAME", "eth0")
        cluster.start()
        if rank == 0:
            dist.barrier()
        else:
            check_sum()

    assert_verdict(run_bare(job, 2), "MismatchError")


def test_ranks_enabled_before_and_after_init_find_each_other(run_bare):
    def job(rank):
        if rank == 0:
            watchdog.enable()
        dist.init_process_group("gloo")
        watchdog.enable()
        wait_until(cluster.is_linked)
        meet()

    assert_healthy(run_bare(job))


def test_two_jobs_on_one_host_do_not_mix(run_bare):
    port = free_port()

    def job(process):
        is_faulty, rank = divmod(process, 2)
        address = f"tcp://127.0.0.1:{port if is_faulty else os.environ['MASTER_PORT']}"
        watchdog.enable()
        dist.init_process_group("gloo", address, rank=rank, world_size=2)
        warm_up()
        meet()
        if is_faulty:
            try:
                dist.barrier() if rank == 0 else check_sum()
            finally:
                post(f"raised{rank}")
        if rank == 0:  # Rank 1 waits for it in the very call at which the other job fails.
            wait_for("raised0", "raised1")
        check_sum()
        return watchdog.last_report()

    ranks = run_bare(job, 4)
    assert_verdict(ranks[2:], "MismatchError", seq=4)
    assert_healthy(ranks[:2])
    assert [(rank.value, "watchdog:" in rank.log) for rank in ranks[:2]] == [(None, False)] * 2
