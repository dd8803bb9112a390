"""The GPU itself fails, as after an illegal address, a device assert or an ECC error."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import socket
import sys
import time

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, ones, warm_up
from harness.order import hang, meet, post, wait_for, wait_for_log

pytestmark = pytest.mark.standin

ILLEGAL_ADDRESS, DEVICE_ASSERT, ECC_ERROR = 700, 710, 214
TEXTS = {
    ILLEGAL_ADDRESS: "CUDA error: an illegal memory access was encountered",
    DEVICE_ASSERT: "CUDA error: device-side assert triggered",
    ECC_ERROR: "CUDA error: uncorrectable ECC error encountered",
}


def fail_gpu(error=ILLEGAL_ADDRESS):
    ctypes.CDLL(None).standinFailDevice(error)


def assert_blamed_on_gpu(ranks, gpu, error=ILLEGAL_ADDRESS):
    says = [TEXTS[error], f"on GPU {gpu} (0000:", socket.gethostname()]
    says.append("out of service" if error == ECC_ERROR else "CUDA_LAUNCH_BLOCKING")
    report = assert_verdict(ranks, "PeerError", cause="crashed", suspects=[gpu], says=says)
    assert "network" not in report["message"]
    assert report["next_step"] == ("drain" if error == ECC_ERROR else "fix_code")


@pytest.mark.parametrize("error", TEXTS)
def test_a_fault_ahead_of_a_queued_call_is_that_ranks_crash(run_nccl, error):
    def job(rank):
        warm_up()
        values = ones()
        if rank == 1:
            torch.cuda._sleep(10**12)
        dist.all_reduce(values)
        if rank == 1:
            fail_gpu(error)
            hang()  # The host has no idea.
        values.tolist()

    first, _, last = run_nccl(job, gone=[1])
    assert_blamed_on_gpu([first, last], 1, error)


@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.parametrize("then", ["raises", "lingers", "exits", "destroys", "aborts"])
def test_a_fault_between_calls_is_named_however_its_rank_goes_on(run_nccl, then, faulty):
    def job(rank):
        warm_up()
        values = ones()
        torch.cuda.synchronize()
        meet("idle")
        if rank == faulty:
            faulthandler.enable()
            fail_gpu()
            if then == "aborts":
                os.abort()
            with contextlib.suppress(*([] if then == "raises" else [RuntimeError])):
                values.tolist()
            if then == "exits":
                sys.exit(3)
            if then == "destroys":
                with contextlib.suppress(RuntimeError):
                    dist.destroy_process_group()
            hang()
        dist.all_reduce(values)
        values.tolist()

    ranks = run_nccl(job, ranks=2, gone=[faulty] if then in ("lingers", "destroys") else [])
    assert_blamed_on_gpu([ranks[1 - faulty]], faulty)
    assert ranks[faulty].report is None
    if then == "aborts":
        assert ranks[faulty].code == -signal.SIGABRT
        assert "Fatal Python error: Aborted" in ranks[faulty].log
    if then == "raises":
        assert TEXTS[ILLEGAL_ADDRESS] in ranks[faulty].message


def test_a_receiver_hears_of_its_senders_fault(run_nccl):
    def job(rank):
        values = ones()
        for last in (False, True):
            if last and rank == 1:
                torch.cuda._sleep(10**12)
            dist.send(values, 0) if rank == 1 else dist.recv(values, 1)
            if last and rank == 1:
                fail_gpu()
                hang()
            values.tolist()

    assert_blamed_on_gpu(run_nccl(job, ranks=2, gone=[1])[:1], 1)


def test_a_job_may_catch_the_fault_and_wind_up_over_gloo(run_nccl):
    def job(rank):
        control = dist.new_group(backend="gloo")
        warm_up()
        torch.cuda.synchronize()
        meet("idle")
        time.sleep(2)  # Torch's own watchdog lets go of the last call.
        if rank == 0:
            fail_gpu()
            with pytest.raises(RuntimeError, match="illegal memory access"):
                ones()
            wait_for("waiting")
            time.sleep(1)  # That is long enough for a wrong verdict.
        post("waiting")
        dist.all_reduce(torch.ones(1), group=control)
        wait_for_log("the GPU of rank 0 has failed")  # Another thread logs it.
        assert watchdog.last_report() is None
        meet()
        os._exit(0)

    ranks = run_nccl(job, ranks=2)
    assert_healthy(ranks)
    assert "the GPU of rank 0 has failed with CUDA error: an illegal" in ranks[0].log


def test_an_abort_for_another_reason_is_no_fault_of_the_gpu(run_nccl):
    def job(rank):
        warm_up()
        if rank == 1:
            os.abort()
        check_sum()

    first, second = run_nccl(job, ranks=2)
    assert second.code == -signal.SIGABRT
    assert_verdict([first], "PeerError", cause="lost", suspects=[1])


@pytest.mark.parametrize("action", ["raise", "warn"])
def test_the_handler_for_aborts_is_there_only_while_the_watchdog_raises(run_nccl, action):
    def job(rank):
        def is_caught():
            with open("/proc/self/status") as status:
                (mask,) = (line.split()[1] for line in status if line.startswith("SigCgt"))
            return bool(int(mask, 16) >> (signal.SIGABRT - 1) & 1)

        signal.signal(signal.SIGABRT, signal.SIG_DFL)
        watchdog.enable(action=action)
        warm_up()
        while_on = is_caught()
        watchdog.disable()
        return [while_on, is_caught()]

    ranks = run_nccl(job, ranks=2, enable=None)
    assert [rank.value for rank in ranks] == [[action == "raise", False]] * 2
