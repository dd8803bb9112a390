"""Ranks that finish, crash or vanish while others need them."""

import atexit
import contextlib
import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import (
    assert_healthy,
    assert_verdict,
    at_line,
    check_sum,
    group_with_timeout,
    ones,
    warm_up,
)
from harness.order import hang, meet, post, time_out_soon, wait_for, wait_for_log, wait_until


def destroy_and_linger():
    dist.destroy_process_group()
    hang()


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    hang()


def fail_and_tidy_up():
    try:
        raise KeyError("no such shard")
    finally:
        destroy_and_linger()


def handle_and_tidy_up():
    try:
        raise KeyError("no such shard")
    except KeyError:
        destroy_and_linger()


def fail_and_tidy_up_with_a_model():
    model = torch.nn.Linear(1, 1)
    model.group = dist.group.WORLD
    threading.Thread(target=hang).start()
    try:
        raise KeyError("no such shard")
    finally:
        dist.destroy_process_group()


# How rank 0, which also serves the store, leaves; the cause; and the start of the message.
DEPARTURES = {
    "sys.exit": (sys.exit, "finished", "rank 0 finished early"),
    "destroy": (destroy_and_linger, "finished", "rank 0 destroyed the group"),
    "destroy in finally": (fail_and_tidy_up, "crashed", "KeyError: 'no such shard'"),
    "destroy in except": (handle_and_tidy_up, "finished", "rank 0 destroyed the group"),
    "held in finally": (fail_and_tidy_up_with_a_model, "crashed", "KeyError: 'no such shard'"),
    "Ctrl-C": (interrupt, "crashed", "rank 0 crashed with KeyboardInterrupt"),
    "os._exit": (lambda: os._exit(0), "lost", "rank 0 died without a word"),
}


@pytest.mark.parametrize("way", DEPARTURES)
@pytest.mark.whole_exit
def test_each_way_to_leave_has_its_cause(run, way):
    def job(rank):
        warm_up()
        meet()
        DEPARTURES[way][0]() if rank == 0 else check_sum()

    _, cause, words = DEPARTURES[way]
    waiters = run(job, gone=[0])[1:]
    assert_verdict(waiters, "PeerError", cause=cause, suspects=[0], seq=4, says=[words])


def test_a_crash_reaches_the_others_with_its_line_though_the_process_lingers(run):
    def job(rank):
        warm_up()
        if rank == 1:
            threading.Thread(target=hang).start()
            raise ValueError('label \x1b[2J"7"\nis out of range')
        check_sum()

    first, _, last = run(job, gone=[1])
    says = ["rank 1 crashed with ValueError", "is out of range", at_line(job, "raise ValueError")]
    report = assert_verdict([first, last], "PeerError", cause="crashed", suspects=[1], says=says)
    assert "\x1b" not in report["message"]


def test_an_error_that_a_rank_has_handled_is_not_a_crash(run_gloo):
    def job(rank):
        warm_up()
        if rank == 0:
            return check_sum()
        try:
            raise ValueError("only logged")
        except ValueError:
            sys.excepthook(*sys.exc_info())

    assert_verdict(run_gloo(job, 2)[:1], "PeerError", cause="finished", suspects=[1])


def test_destroying_a_subgroup_fails_only_that_group(run):
    def job(rank):
        group = dist.new_group(group_desc="eval")
        check_sum(group)
        check_sum()
        if rank == 1:
            dist.destroy_process_group(group)
            del group  # On Gloo it would go on working.
        else:
            with pytest.raises(watchdog.PeerError, match="rank 1 destroyed the group"):
                check_sum(group)
            watchdog.lift_quarantine()
            post("raised")
        wait_for("raised")
        check_sum()

    assert_healthy(run(job, 2))


@pytest.mark.parametrize("block", ["except", "finally, caught further out", "finally"])
def test_a_timeout_reaches_the_stalled_rank_only_if_it_ends_the_waiter(run_gloo, block):
    def job(rank):
        def wait_and_tidy_up():
            try:
                dist.barrier(group)
            except RuntimeError:
                if block == "except":
                    return dist.destroy_process_group()
                raise
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()

        warm_up()
        group = group_with_timeout(2)
        if rank == 1:
            with contextlib.suppress(*[RuntimeError] * (block != "finally")):
                wait_and_tidy_up()
            post("survived")
        else:
            wait_for("survived")
            wait_until(lambda: watchdog.status()["ranks"][1]["state"] != "running")

    ranks = run_gloo(job, 2)
    if block == "finally":
        assert_verdict(ranks, "StallError", suspects=[0])
    else:
        assert_healthy(ranks)


def test_a_job_that_catches_an_error_after_its_finally_is_watched_in_its_next_world(run_gloo):
    def job(rank):
        store = dist.FileStore("store", 2)
        for attempt in ("first", "second"):
            own = dist.PrefixStore(attempt, store)
            dist.init_process_group("gloo", store=own, rank=rank, world_size=2)
            with contextlib.suppress(KeyError):
                try:
                    warm_up()
                    if attempt == "first":
                        raise KeyError("no such shard")
                    dist.barrier() if rank else check_sum()
                finally:
                    dist.destroy_process_group()

    assert_verdict(run_gloo(job, 2, init=None), "MismatchError", seq=4)


@pytest.mark.parametrize("destroys", ["the world", "the group"])
def test_a_destroyed_gloo_group_works_for_as_long_as_it_is_held(run_gloo, destroys):
    def job(rank):
        group = dist.new_group()
        warm_up(group)
        if rank == 1:
            dist.destroy_process_group(group if destroys == "the group" else None)
            wait_for_log("destroyed the group")
        total = ones()
        group.allreduce([total]).wait()
        return total.tolist()

    ranks = run_gloo(job, 2, enable={"warn_after": 0.5})
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[2] * 4] * 2


def test_a_frozen_rank_is_lost_at_the_timeout(run_gloo):
    def job(rank):
        warm_up()
        time_out_soon(2)
        meet()
        os.kill(os.getpid(), signal.SIGSTOP) if rank == 0 else check_sum()

    waiters = run_gloo(job, gone=[0])[1:]
    assert_verdict(waiters, "PeerError", cause="lost", suspects=[0], says=["stopped answering"])


@pytest.mark.whole_exit
def test_a_rank_has_not_finished_while_its_threads_and_exit_hooks_run(run_gloo):
    def job(rank):
        def after(warnings):
            wait_for_log("rank 1 is still", warnings)
            check_sum()

        warm_up()
        if rank == 1:
            threading.Thread(target=after, args=[1]).start()
            atexit.register(after, 2)
        else:
            check_sum()
            check_sum()

    assert_healthy(run_gloo(job, 2, enable={"warn_after": 0.5}))


@pytest.mark.whole_exit
def test_an_exit_hook_from_before_enable_may_still_make_its_call(run_gloo):
    def job(rank):
        def last_call():
            wait_for_log("rank 1 is still")
            dist.barrier()
            dist.destroy_process_group()

        if rank == 1:
            atexit.register(last_call)
        watchdog.enable(warn_after=0.5)
        warm_up()
        if rank == 0:
            dist.barrier()

    assert_healthy(run_gloo(job, 2, enable=None))


def test_transfers_between_live_ranks_go_on_after_a_death(run_gloo):
    def job(rank):
        warm_up()
        meet("warm")
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        # In this order the barrier never reaches Gloo, where its failure could block a live pair.
        for call in (lambda: dist.recv(ones(), 2), dist.barrier):
            with pytest.raises(watchdog.PeerError) as caught:
                call()
            assert caught.value.report.suspects == [2]
        values = ones() * (rank + 5)
        dist.recv(values, 0) if rank else dist.send(values, 1)
        return values.tolist()

    live = run_gloo(job, gone=[2])[:2]
    assert_healthy(live)
    assert live[1].value == [5] * 4


def test_a_hang_in_destroy_process_group_names_the_rank_that_is_elsewhere(run_gloo):
    def job(rank):
        warm_up()
        time_out_soon()
        if rank == 1:
            hang()
        dist.all_reduce(ones(), async_op=True)
        dist.destroy_process_group()

    assert_verdict(run_gloo(job, 2), "StallError", suspects=[1])


def test_a_receive_from_any_rank_fails_only_when_nobody_is_left(run_gloo):
    def job(rank):
        warm_up()
        if rank == 2:
            wait_for_log("rank 2 is still")
            dist.send(ones(), 0)
        while rank == 0:
            print("heard from", dist.recv(ones()))

    server = run_gloo(job, enable={"warn_after": 0.5})[0]
    assert_verdict([server], "PeerError", cause="finished", suspects=[1, 2], op="recv")
    assert "heard from 2" in server.log


def test_a_rank_that_comes_long_after_a_departure_is_told_at_once(run):
    def job(rank):
        check_sum()
        pids = ones(3, dtype=torch.int64)
        dist.all_gather_into_tensor(pids, torch.tensor([os.getpid()]).to(pids.device))
        pids = pids.tolist()
        meet()
        if rank < 2:
            return 1 / (1 - rank)
        wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in pids[:2]))
        check_sum()

    assert_verdict(run(job)[2:], "PeerError", cause="crashed", suspects=[1], seq=3)
