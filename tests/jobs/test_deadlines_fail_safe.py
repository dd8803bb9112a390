"""A wait that torch would have ended still ends, whatever happens to the watchdog."""

import contextlib
import fcntl
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, ones, set_torchs_timeout, warm_up
from harness.order import hang, meet, post, wait_for, wait_for_log, wait_until
from watchdog._session import session

# Stops one thread until this process ends.
FREEZE = """
import ctypes, sys, time
SEIZE, INTERRUPT = 0x4206, 0x4207
ptrace, thread = ctypes.CDLL(None).ptrace, int(sys.argv[1])
print(ptrace(SEIZE, thread, 0, 0) == 0 and ptrace(INTERRUPT, thread, 0, 0) == 0, flush=True)
sys.stdin.read()
"""


def find_the_monitor():
    """None while a thread that it has just started still bears its name."""
    named = [it.name for it in Path("/proc/self/task").iterdir() if name_of(it) == "watchdog\n"]
    return named[0] if len(named) == 1 else None


def freeze_the_monitor():
    command = [sys.executable, "-S", "-c", FREEZE, wait_until(find_the_monitor)]
    sys.tracer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if sys.tracer.stdout.readline() != b"True\n":
        os._exit(77)


def name_of(task):
    with contextlib.suppress(OSError):  # It has just ended.
        return (task / "comm").read_text()


def fill_stderr():
    _, pipe = os.pipe()
    os.write(pipe, bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
    os.dup2(pipe, 2)


def skip_unless_traced(rank):
    if rank.code == 77:
        pytest.skip("ptrace is refused here")


@pytest.mark.parametrize("call", ["sum", "recv"])
@pytest.mark.parametrize("harm", ["freeze", "fault", "none"])
def test_a_wait_on_gloo_ends_although_stderr_is_full(run_gloo, harm, call):
    def job(rank):
        group = dist.new_group(timeout=timedelta(seconds=2))
        warm_up(group)
        if rank == 1:
            hang()
        if harm == "freeze":
            freeze_the_monitor()
        began = time.monotonic()
        work = dist.irecv(ones(), 1, group) if call == "recv" else None
        work = work or dist.all_reduce(ones(), group=group, async_op=True)
        fill_stderr()
        if harm == "fault":
            session.native.inject_fault("watchdog")
        try:
            work.wait()
        except RuntimeError:
            os._exit(7 if time.monotonic() - began > 1.5 else 8)

    waiter = run_gloo(job, 2, gone=[1], limit=30)[0]
    skip_unless_traced(waiter)
    assert waiter.code == 7


def test_a_receive_ends_beside_running_collectives_when_the_monitor_is_frozen(run_gloo):
    def job(rank):
        def listen():
            with pytest.raises(RuntimeError):
                dist.recv(ones(), 1, group)
            os._exit(7)

        group = dist.new_group(timeout=timedelta(seconds=2))
        warm_up(group)
        if rank == 0:
            freeze_the_monitor()
            threading.Thread(target=listen).start()
        with contextlib.suppress(RuntimeError):
            while True:
                check_sum(group)
                dist.barrier(group)
                time.sleep(0.01)
        hang()

    waiter = run_gloo(job, 2, gone=[1], limit=30)[0]
    skip_unless_traced(waiter)
    assert waiter.code == 7


def after_a_departure(rank):
    """A group whose collectives have failed, and whose transfers go on."""
    group = dist.new_group(timeout=timedelta(seconds=3))
    warm_up(group)
    meet()
    if rank == 2:
        os._exit(0)
    with pytest.raises(watchdog.PeerError):
        check_sum(group)
    return group


def test_disable_gives_back_the_deadline_of_a_transfer_that_outlasts_a_departure(run_gloo):
    def job(rank):
        group = after_a_departure(rank)
        if rank == 1:
            hang()
        threading.Timer(0.5, watchdog.disable).start()
        with pytest.raises(RuntimeError):
            dist.recv(ones(), 1, group)

    assert_healthy(run_gloo(job, gone=[1], limit=30)[:1])


def test_a_fault_spares_the_transfers_that_outlast_a_departure(run_gloo):
    def job(rank):
        group = after_a_departure(rank)
        if rank == 0:
            session.native.inject_fault("watchdog")
            wait_for_log("internal error")
            time.sleep(1)
        post(f"ready{rank}")
        wait_for("ready0", "ready1")
        (dist.recv if rank else dist.send)(ones(), 1 - rank, group)
        post(f"sent{rank}")
        wait_for("sent0", "sent1")

    assert [rank.code for rank in run_gloo(job)] == [0, 0, 0]


def test_a_timeout_of_a_calls_own_outlasts_its_groups(run_gloo):
    def job(rank):
        group, long = dist.new_group(timeout=timedelta(seconds=1.5)), timedelta(seconds=30)
        warm_up(group)
        time.sleep(3 * rank)
        (dist.isend if rank else dist.irecv)(ones(), 1 - rank, group).wait(long)
        threading.Timer(0.5, watchdog.disable).start()
        time.sleep(3 * rank)
        dist.monitored_barrier(group, long)

    assert_healthy(run_gloo(job, 2))


def test_torchs_watchdog_ends_a_wait_on_nccl_when_the_monitor_is_frozen(run_nccl):
    def job(rank):
        warm_up()
        set_torchs_timeout(2)
        if rank == 1:
            hang()
        freeze_the_monitor()
        check_sum()

    waiter = run_nccl(job, 2, gone=[1], env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1"})[0]
    skip_unless_traced(waiter)
    assert waiter.code == -signal.SIGABRT


def test_a_function_that_is_only_named_like_a_debuggers_is_a_stall(run_gloo):
    def job(rank):
        Path(f"pdb_{rank}.py").write_text("import time\ndef interaction():\n    time.sleep(600)\n")
        sys.path.insert(0, os.getcwd())
        proteins = importlib.import_module(f"pdb_{rank}")
        set_torchs_timeout(1.5)
        proteins.interaction() if rank else check_sum()

    assert_verdict(run_gloo(job, 2), "StallError", suspects=[1])


def signal_by_turns(pids, stopped, running, times):
    turn = f"kill -STOP {pids}; sleep {stopped}; kill -CONT {pids}; sleep {running}"
    subprocess.Popen(["sh", "-c", f"for _ in $(seq {times}); do {turn}; done; touch turns.event"])


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_throttled_rank_runs_out_of_time_if_the_other_ran_meanwhile(run_gloo, is_watched):
    def job(rank):
        set_torchs_timeout(8)  # The throttled rank is awake for less than this in the whole test.
        if rank == 1 and not is_watched:
            watchdog.disable()
        if rank == 1:
            hang()
        signal_by_turns(os.getpid(), 0.95, 0.12, 60)
        try:
            check_sum()
        except watchdog.HangError:
            os._exit(7)  # Shutting down would be throttled too.

    assert run_gloo(job, 2, gone=[1], limit=60)[0].code == 7


def test_a_job_that_is_suspended_as_a_whole_loses_no_time(run_gloo):
    def job(rank):
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        set_torchs_timeout(3)
        if rank == 1:
            time.sleep(0.3)
            signal_by_turns(f"{pids[0]} {pids[1]}", 4, 0.3, 1)
            wait_for("turns")
        check_sum()

    assert_healthy(run_gloo(job, 2))
