"""Handlers that were written for torch's errors match ours, and a handled verdict has an end."""

import os
import pickle
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import (
    assert_healthy,
    assert_verdict,
    check_sum,
    ones,
    ranks_heard,
    set_torchs_timeout,
    warm_up,
)
from harness.order import hang, meet, post, wait_for, wait_until

CALLS = {
    "all_reduce": lambda group: dist.all_reduce(ones(), group=group),
    "recv": lambda group: dist.recv(ones(), 1, group=group),
    "send": lambda group: dist.send(ones(), 1, group=group),
    "future": lambda group: dist.barrier(group, async_op=True).get_future().wait(),
}


def time_out_once(rank, call="all_reduce"):
    """Rank 0 catches a timeout in a group of its own, and gets the error's text."""
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    if rank == 1:
        return wait_for("caught")
    with pytest.raises(RuntimeError) as caught:
        CALLS[call](group)
    post("caught")
    return str(caught.value)


@pytest.mark.parametrize("call", CALLS)
def test_a_timeout_has_gloos_words(run_gloo, call):
    def job(rank):
        return time_out_once(rank, call)

    text = run_gloo(job, ranks=2)[0].value
    direction = "send" if call == "send" else "recv"
    assert f"Timed out waiting 2000ms for {direction} operation to complete" in text
    assert "rank 1 is stuck" in text
    assert "by peer" not in text


@pytest.mark.parametrize("how", ["killed", "finished"])
def test_a_departure_has_gloos_words(run_gloo, how):
    def job(rank):
        warm_up()
        wait_until(lambda: ranks_heard() == 2)
        meet()
        if rank == 1:
            return os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else None
        texts = []
        for _ in range(2):
            with pytest.raises(watchdog.PeerError) as caught:
                check_sum()
            texts.append(str(caught.value))
        return texts

    assert ["by peer" in text for text in run_gloo(job, ranks=2)[0].value] == [True, True]


def test_a_stalled_rank_is_interrupted_with_the_words_of_its_next_call(run_gloo):
    def job(rank):
        set_torchs_timeout(1)
        hang() if rank else check_sum()

    ranks = run_gloo(job, ranks=2)
    assert_verdict(ranks, "StallError", suspects=[1])
    assert ["by peer" in rank.message for rank in ranks] == [False, True]


def test_a_failed_set_up_is_also_of_torchs_class(run_gloo):
    def job(rank):
        with pytest.raises(dist.DistStoreError, match=r"(?i)timed out after") as caught:
            dist.init_process_group("gloo", world_size=2, timeout=timedelta(seconds=2))
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, dist.DistStoreError) and isinstance(copy, watchdog.RendezvousError)
        assert (str(copy), copy.report) == (str(caught.value), caught.value.report)

    assert_healthy(run_gloo(job, ranks=1, init=None))


def test_a_set_up_with_a_short_timeout_raises_when_its_peer_has_crashed(run_gloo):
    def job(rank):
        warm_up()
        if rank == 1:
            raise ValueError("bad batch")
        with pytest.raises(dist.DistError) as caught:
            dist.new_group(timeout=timedelta(seconds=5))
        return isinstance(caught.value, dist.DistStoreError), caught.value.report.cause

    assert run_gloo(job, ranks=2)[0].value == [True, "crashed"]


def test_a_blocking_wait_on_nccl_raises_torchs_class_and_words(run_nccl):
    def job(rank):
        set_torchs_timeout(1)
        if rank == 1:
            hang()
        with pytest.raises(dist.DistBackendError, match="operation timeout") as caught:
            dist.all_reduce(ones(), async_op=True).wait()
        return isinstance(pickle.loads(pickle.dumps(caught.value)), watchdog.StallError)

    assert run_nccl(job, ranks=2, env={"TORCH_NCCL_BLOCKING_WAIT": "1"})[0].value is True


class SlowToClose:
    def __del__(self, sleep=time.sleep):
        sleep(9.5)


@pytest.mark.whole_exit
def test_a_slow_exit_after_a_caught_error_is_left_alone(run_gloo):
    def job(rank):
        time_out_once(rank)
        torch.uploader = SlowToClose()

    assert_healthy(run_gloo(job, ranks=2))


def test_a_crash_after_a_caught_error_gets_a_report_of_its_own(run_gloo):
    def job(rank):
        time_out_once(rank)
        for _ in range(10):
            check_sum()
            time.sleep(0.1)
        if rank == 0:
            raise KeyError("another fault")
        check_sum()

    assert_verdict(run_gloo(job, ranks=2)[1:], "PeerError", cause="crashed", says=["another fault"])


def test_an_old_verdict_does_not_replace_an_error_of_a_later_set_up(run_gloo):
    def job(rank):
        def make(*_):
            raise ValueError("no such backend")

        dist.Backend.register_backend("broken", make, devices=["cpu"])
        time_out_once(rank)
        check_sum()
        with pytest.raises(ValueError, match="no such backend") as caught:
            dist.new_group(backend="broken")
        return isinstance(caught.value, watchdog.HangError)

    assert [rank.value for rank in run_gloo(job, ranks=2)] == [False, False]
