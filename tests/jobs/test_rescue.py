"""enable(on_hang=...) saves what can be saved before anything is aborted."""

import contextlib
import json
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_verdict, check_sum, folder, ones, warm_up
from harness.order import meet, wait_until, wait_until_blocked


def note(rank, value):
    (folder() / f"saved{rank}").write_text(json.dumps(value))


def notes(run):
    return {int(path.name[5:]): json.loads(path.read_text()) for path in run.folder.glob("saved*")}


def stall(rank, values, **settings):
    warm_up()
    watchdog.enable(timeout=1, **settings)
    meet("armed")  # A late rank would otherwise get the verdict before it has its callback.
    if rank == 1:
        time.sleep(600)
    dist.all_reduce(values)


def test_every_rank_saves_the_buffer_from_before_the_stuck_call(run):
    def job(rank):
        weights, gradient = ones(), torch.full((4,), 7.0).to(ones().device)

        def save(report):
            time.sleep(0.4 * rank)  # Meanwhile no other rank may abort.
            torch.save(weights, f"weights{rank}")
            note(rank, [report.cause, report.tainted, torch.load(f"weights{rank}").tolist()])

        stall(rank, gradient, on_hang=save)
        weights.copy_(gradient)  # The optimizer's step, which on a GPU is queued at once.
        weights.tolist()

    ranks = run(job, env={"FAKE_ABORT_RELEASES_PEERS": "1"})
    assert_verdict(ranks, "StallError", suspects=[1])
    assert notes(run) == {rank: ["stalled", False, [1] * 4] for rank in range(3)}


@pytest.mark.standin
def test_a_rank_that_destroys_the_failed_group_does_not_abort_it_while_others_save(run_nccl):
    def job(rank):
        def save():
            time.sleep(1.5)
            note(rank, True)

        group = dist.new_group()
        warm_up(group)
        watchdog.enable(on_hang=save if rank == 0 else None)
        with contextlib.suppress(watchdog.MismatchError):
            if rank == 2:  # It comes too late to be in the verdict's scope.
                wait_until(watchdog.last_report)
                dist.destroy_process_group(group)
            else:
                dist.all_reduce(ones(4 + rank), group=group)
                torch.cuda.synchronize()
        return (folder() / "saved0").exists()

    assert [rank.value for rank in run_nccl(job)] == [True] * 3


@pytest.mark.standin
def test_it_waits_for_a_gpu_that_is_still_in_the_step_before(run_nccl):
    def job(rank):
        weights, stepped, gradient = ones(), torch.full((4,), 2.0).cuda(), ones(4 + rank)
        watchdog.enable(on_hang=lambda: note(rank, weights.tolist()))
        warm_up()
        torch.cuda._sleep(2 * 10**9)
        weights.copy_(stepped)
        dist.all_reduce(gradient)
        torch.cuda.synchronize()

    assert_verdict(run_nccl(job, ranks=2), "MismatchError")
    assert notes(run_nccl) == {0: [2] * 4, 1: [2] * 4}


def test_the_survivors_of_a_killed_rank_run_it(run):
    def job(rank):
        watchdog.enable(on_hang=lambda report: note(rank, report.suspects))
        warm_up()
        if rank == 0:
            wait_until_blocked(1, 2, collectives=4)
            os.kill(os.getpid(), signal.SIGKILL)
        check_sum()

    assert_verdict(run(job)[1:], "PeerError", cause="lost")
    assert notes(run) == {1: [0], 2: [0]}


def test_a_rank_that_crashes_stays_until_the_others_have_saved(run):
    def job(rank):
        def save():
            time.sleep(2.5)
            state = (folder() / "stat").read_text().rpartition(") ")[2][0]
            note(rank, state != "Z")

        watchdog.enable(on_hang=save)
        if rank == 1:
            (folder() / "stat").symlink_to(f"/proc/{os.getpid()}/stat")
        warm_up()
        if rank == 1:
            wait_until_blocked(0, collectives=4)
            raise ValueError("bad batch")
        check_sum()

    ranks = run(job, ranks=2)
    assert_verdict(ranks[:1], "PeerError", cause="crashed")
    assert notes(run)[0] is True


def test_it_runs_on_a_rank_that_is_stuck_inside_torch_save(run_nccl):
    def job(rank):
        values = ones()
        stall(rank, values, on_hang=lambda: note(rank, True))
        torch.save(values, f"stuck{rank}")

    assert_verdict(run_nccl(job, ranks=2), "StallError", suspects=[1])
    assert notes(run_nccl) == {0: True, 1: True}


def test_a_callback_that_never_ends_is_given_up_on(run):
    def job(rank):
        def save():
            threading.Event().wait(600 * rank)

        stall(rank, ones(), on_hang=save, on_hang_timeout=3)
        check_sum()

    ranks = run(job, ranks=2)
    assert_verdict(ranks, "StallError", suspects=[1])
    assert ["on_hang callback did not finish" in rank.log for rank in ranks] == [False, True]


def test_its_errors_are_logged_and_do_not_hide_the_hang(run):
    def job(rank):
        mistakes = [check_sum, watchdog.fence, lambda: 1 / 0]
        stall(rank, ones(), on_hang=lambda: mistakes[rank]())
        check_sum()

    ranks = run(job)
    assert_verdict(ranks, "StallError", suspects=[1])
    assert all("the on_hang callback failed" in rank.log for rank in ranks)
    assert "may not call all_reduce" in ranks[0].log
    assert "may not call fence()" in ranks[1].log
    assert "ZeroDivisionError" in ranks[2].log


def test_it_may_not_replay_collectives_either(run_nccl):
    def job(rank):
        warm_up()
        values, graph = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(values)
        stall(rank, values, on_hang=lambda: graph.replay())
        values.tolist()

    ranks = run_nccl(job, ranks=2)
    assert [rank.error for rank in ranks] == ["StallError"] * 2
    assert all("may not replay" in rank.log for rank in ranks)


def test_a_copy_that_blocks_is_given_up_on_and_its_garbage_is_not_saved(run_nccl):
    def job(rank):
        weights = ones()

        def save():
            with torch.cuda.stream(torch.cuda.default_stream()):  # the one that is stuck
                note(rank, weights.tolist())

        try:
            stall(rank, weights, on_hang=save, on_hang_timeout=3)
            torch.cuda.synchronize()
        finally:
            time.sleep(1)  # By now the abort has let the copy return.

    ranks = run_nccl(job, ranks=2)
    assert_verdict(ranks, "StallError", suspects=[1])
    assert notes(run_nccl) == {1: [1] * 4}
    assert "A copy from the GPU can block" in ranks[0].log
