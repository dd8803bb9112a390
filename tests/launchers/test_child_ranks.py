"""Ranks that a script starts by itself, through multiprocessing."""

import json
import multiprocessing

import pytest
import torch.distributed as dist
import torch.multiprocessing as mp

import watchdog
from harness import assert_healthy, at_line, check_sum, folder, warm_up

PARENT = {"ranks": 1, "init": None}


def join_group(rank):
    dist.init_process_group("gloo", rank=rank, world_size=3)
    warm_up()


def healthy_rank(rank):
    join_group(rank)
    assert watchdog.is_enabled()
    watchdog.fence()
    dist.destroy_process_group()


def crashing_rank(rank, enabled_in):
    if enabled_in != "parent":
        watchdog.enable()
    if enabled_in == "child, twice":
        watchdog.disable()
        watchdog.enable()
    try:
        join_group(rank)  # The verdict may find a slow rank still in here.
        if rank == 1:
            raise KeyError("no such shard")
        check_sum()
    except watchdog.HangError as error:
        (folder() / f"report{rank}").write_text(json.dumps(error.report.to_dict()))
        raise


def assert_both_heard_of_the_crash(job_folder, line):
    first, second = (json.loads((job_folder / f"report{rank}").read_text()) for rank in (0, 2))
    assert first == second
    assert (first["cause"], first["suspects"]) == ("crashed", [1])
    assert all(words in first["message"] for words in ("KeyError", "no such shard", line))


def test_ranks_forked_from_an_enabled_parent_finish(run_gloo):
    def job(_):
        mp.start_processes(healthy_rank, nprocs=3, start_method="fork")
        return watchdog.last_report()

    (parent,) = run_gloo(job, **PARENT)
    assert_healthy([parent])
    assert (parent.value, "watchdog" in parent.log) == (None, False)


@pytest.mark.parametrize("enabled_in", ["parent", "child", "child, twice"])
def test_a_forked_ranks_crash_reaches_the_others(run_gloo, enabled_in):
    def job(_):
        fork = multiprocessing.get_context("fork")
        arguments = [(rank, enabled_in) for rank in range(3)]
        children = [fork.Process(target=crashing_rank, args=each) for each in arguments]
        for child in children:
            child.start()
        for child in children:
            child.join()
        return [child.exitcode for child in children]

    (parent,) = run_gloo(job, **PARENT, enable=() if enabled_in == "parent" else None)
    assert parent.value == [1, 1, 1]
    assert_both_heard_of_the_crash(run_gloo.folder, at_line(crashing_rank, "raise KeyError"))


def test_the_parent_gets_the_verdict_of_forked_ranks(run_gloo):
    def job(_):
        def rank_main(rank):
            join_group(rank)
            dist.barrier() if rank == 2 else check_sum()

        mp.start_processes(rank_main, nprocs=3, start_method="fork")

    (parent,) = run_gloo(job, **PARENT)
    assert parent.error == "ProcessRaisedException"
    assert "watchdog.MismatchError: rank 2 called barrier" in parent.message


def test_a_spawned_ranks_crash_reaches_the_others(shell):
    script = """\
        import json, pathlib, sys
        import torch, torch.distributed as dist, torch.multiprocessing as mp
        import watchdog

        watchdog.enable()

        def train(rank, store):
            watchdog.disable()
            watchdog.enable()
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
            try:
                dist.barrier()
                if rank == 1:
                    raise KeyError("no such shard")
                dist.all_reduce(torch.ones(4))
            except watchdog.HangError as error:
                pathlib.Path(f"report{rank}").write_text(json.dumps(error.report.to_dict()))
                raise

        if __name__ == "__main__":
            ranks = mp.spawn(train, (sys.argv[1],), nprocs=3, join=False)
            while not ranks.join(grace_period=30):
                pass
    """
    shell.write("train.py", script)
    code, log = shell.python("train.py", shell.folder / "store")
    assert code == 1
    assert "no such shard" in log.partition("ProcessRaisedException")[2]
    assert_both_heard_of_the_crash(shell.folder, "train.py:14")


def test_a_fork_straight_after_enable_leaves_the_child_a_working_watchdog(run_gloo):
    def job(_):
        def in_child(work):
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
            assert child.exitcode == 0

        def rank_main():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            assert watchdog.status()["ranks"]

        for _ in range(10):
            in_child(lambda: (watchdog.enable(), in_child(rank_main)))

    assert_healthy(run_gloo(job, **PARENT, enable=None))
