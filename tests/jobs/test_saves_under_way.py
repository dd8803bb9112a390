"""A save that is making progress is never interrupted, and nothing else holds up an error."""

import fcntl
import os
import signal
import sqlite3
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_verdict, check_sum, folder, group_with_timeout, ones, warm_up
from harness.order import hang, meet, post, wait_for, wait_until

PARTS = 20


class SlowUpload:
    """Writes no file until it is done, so only torch.save shows its progress."""

    def __init__(self, seconds):
        self.parts, self.pause = [], seconds / PARTS

    def write(self, data):
        if len(data) >= 4096:
            post("saving")
            time.sleep(self.pause)
        self.parts.append(bytes(data))

    def flush(self):
        Path("saved").write_bytes(b"".join(self.parts))


def with_torch(seconds):
    torch.save([torch.ones(1024) for _ in range(PARTS)], SlowUpload(seconds))
    post("saved")


def by_hand(seconds):
    with open("saved", "wb") as file:
        for _ in range(PARTS):
            file.write(bytes(16384))
            post("saving")
            time.sleep(seconds / PARTS)
    post("saved")


def as_text(seconds):
    with open("saved", "w") as file:
        for _ in range(PARTS):
            file.write("0.125,0.25,0.5\n" * 40_000)
            post("saving")
            time.sleep(seconds / PARTS)
    post("saved")


def in_shards(seconds):
    for part in range(PARTS):
        np.save(f"shard{part}", np.ones(4))
        post("saving")
        time.sleep(seconds / PARTS)
    post("saved")


def by_a_child(seconds):
    script = f"for _ in $(seq {PARTS}); do head -c 9000 /dev/zero; sleep {seconds / PARTS}; done"
    with subprocess.Popen(f"{script} > saved", shell=True) as child:
        wait_until(Path("saved").exists)
        post("saving")
        child.wait()
    post("saved")


def is_saved(job_folder):
    return (job_folder / "saved.event").exists()


@pytest.mark.parametrize("save", ["with_torch", "by_hand", "as_text", "in_shards", "by_a_child"])
def test_a_stalled_rank_raises_when_its_save_has_ended(run, save):
    def job(rank):
        warm_up()
        if rank == 0:
            globals()[save](4)
            hang()
        wait_for("saving")
        watchdog.enable(timeout=0.5)
        check_sum()

    assert_verdict(run(job, ranks=2), "StallError", suspects=[0])
    assert is_saved(run.folder)


def test_no_rank_raises_early_while_another_saves_since_a_launcher_would_kill_that(run):
    def job(rank):
        warm_up()
        if rank == 0:
            threading.Thread(target=with_torch, args=[5], daemon=True).start()
        wait_for("saving")
        with pytest.raises(watchdog.MismatchError):
            values = ones()
            dist.broadcast(values, 1) if rank else dist.all_reduce(values)
            values.tolist()
            hang()  # On a GPU, the two calls may complete.
        return is_saved(folder())

    ranks = run(job, ranks=2)
    assert [rank.value for rank in ranks] == [True, True]
    assert "the error waits for a save on rank 0" in ranks[0].log


def test_a_mismatch_of_other_ranks_waits_for_text_that_the_main_thread_writes_slowly(run_gloo):
    def job(rank):
        pair = dist.new_group([1, 2])
        if rank == 0:
            with open("predictions.csv", "w") as file:
                for _ in range(3 * PARTS):
                    print("0.125,0.25", file=file, flush=True)
                    post("saving")
                    time.sleep(0.1)
                post("saved")
        else:
            wait_for("saving")
            with pytest.raises(watchdog.MismatchError):
                dist.barrier(pair) if rank == 1 else dist.all_reduce(ones(), group=pair)
        was_saved = is_saved(folder())
        meet()
        return was_saved

    assert [rank.value for rank in run_gloo(job, ranks=3)] == [True] * 3


def test_gloos_timeout_is_raised_on_time_while_a_peer_saves(run_gloo):
    def job(rank):
        group = group_with_timeout(2)
        if rank == 0:
            return with_torch(7)
        with pytest.raises(watchdog.StallError):
            dist.barrier(group)
        return is_saved(folder())

    assert run_gloo(job, ranks=2)[1].value is False
    assert is_saved(run_gloo.folder)


def test_the_exit_after_an_error_waits_for_the_save_of_a_daemon_thread(run):
    def job(rank):
        warm_up()
        if rank == 1:
            wait_for("saving")
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Thread(target=with_torch, args=[9], daemon=True).start()
        check_sum()

    assert_verdict(run(job, ranks=2)[:1], "PeerError", suspects=[1])
    assert len(torch.load(run.folder / "saved")) == PARTS


def test_a_save_that_is_stuck_does_not_hold_the_error_back_for_long(run_gloo):
    def job(rank):
        warm_up()
        if rank == 0:
            with_torch(600 * PARTS)
        wait_for("saving")
        watchdog.enable(timeout=0.5)
        check_sum()

    assert_verdict(run_gloo(job, ranks=2, limit=30), "StallError", suspects=[0])


def test_a_database_that_keeps_changing_does_not_hold_the_error_back_for_long(run_gloo):
    def job(rank):
        warm_up()
        database = sqlite3.connect(f"metrics{rank}.db", isolation_level=None)
        database.execute("create table losses (loss)")
        while rank == 0:
            database.execute("insert into losses values (1)")
            post("logging")
            time.sleep(0.05)
        wait_for("logging")
        watchdog.enable(timeout=0.5)
        check_sum()

    assert_verdict(run_gloo(job, ranks=2, limit=45), "StallError", suspects=[0])


@pytest.mark.parametrize(("mode", "line"), [("w", "still waiting\n"), ("ab", b"\0\1\2")])
def test_a_growing_log_is_no_save(run_gloo, mode, line):
    def job(rank):
        warm_up()
        with open(f"progress{rank}", mode) as log:
            while rank == 0:
                log.write(line)
                log.flush()
                post("logging")
                time.sleep(0.05)
        wait_for("logging")
        watchdog.enable(timeout=0.5)
        check_sum()

    ranks = run_gloo(job, ranks=2, limit=30)
    assert_verdict(ranks, "StallError", suspects=[0])
    assert "waits for a save" not in ranks[0].log


@pytest.mark.parametrize("content", ["", "held by rank 0\n"])
def test_looking_for_saves_leaves_the_jobs_file_locks_in_place(run_gloo, content):
    def job(rank):
        with open(f"lock{rank}", "w") as own:
            fcntl.lockf(own, fcntl.LOCK_EX)
            print(content, end="", file=own, flush=True)
            with pytest.raises(watchdog.MismatchError):
                dist.barrier() if rank else check_sum()
            meet("told")
            with open(f"lock{1 - rank}", "a") as other, pytest.raises(BlockingIOError):
                fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            meet()

    assert [rank.code for rank in run_gloo(job, 2)] == [0, 0]
