"""Jobs that the watchdog must end, each with the right verdict."""

import contextlib
import ctypes
import os
import time

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_told, assert_verdict, check_sum, folder, ones, warm_up
from harness.order import hang, meet

TIMEOUT = 3
DEVICE_ASSERT = 710  # cudaErrorAssert
BYTES = {"16 B": 16, "64 KB": 1 << 16, "4 MB": 1 << 22, "64 MB": 1 << 26}
WAITS = {
    ".item()": lambda values: values.item(),
    ".cpu()": lambda values: values.cpu(),
    "synchronize()": lambda values: torch.cuda.synchronize(),
}


@contextlib.contextmanager
def until_the_error():
    """Notes how long it takes, from when both ranks are here."""
    meet("fault")
    started = time.monotonic()
    try:
        yield
    finally:
        (folder() / f"{os.environ['RANK']}.seconds").write_text(str(time.monotonic() - started))


def outcome(ranks, job_folder):
    endings = " and ".join(dict.fromkeys(rank.error or f"exit {rank.code}" for rank in ranks))
    seconds = [float(path.read_text()) for path in job_folder.glob("*.seconds")]
    return f"{endings} after {max(seconds):.2f} s" if len(seconds) == len(ranks) else endings


def variables_in(case):
    return dict([case.split("=")]) if "=" in case else {}


def stall(rank, call, **settings):
    warm_up()
    watchdog.enable(timeout=TIMEOUT, **settings)
    with until_the_error():
        hang() if rank == 1 else call()


@pytest.mark.parametrize("wait", WAITS)
def test_a_stall_under(run_pair, run_nccl, seen, wait):
    def job(rank):
        values = ones(1)
        stall(rank, lambda: (dist.all_reduce(values), WAITS[wait](values)))

    ranks = run_pair(job)
    assert_verdict(ranks, "StallError", suspects=[1], seq=4, op="all_reduce")
    seen(f"{outcome(ranks, run_nccl.folder)}, with timeout={TIMEOUT}")


@pytest.mark.parametrize("variable", [*WAITS, "CUDA_DEVICE_MAX_CONNECTIONS=1"])
def test_the_copy_in_on_hang_under(run_pair, run_nccl, seen, variable):
    def job(rank):
        weights, gradient = ones(1 << 22), ones(1 << 22)

        def step():
            dist.all_reduce(gradient)
            weights.copy_(gradient)
            WAITS.get(variable, WAITS["synchronize()"])(gradient[0])

        stall(rank, step, on_hang=lambda: torch.save(weights, f"{rank}.pt"), on_hang_timeout=10)

    ranks = run_pair(job, env=variables_in(variable))
    assert not any("did not finish" in rank.log for rank in ranks), "the copy blocked"
    assert_verdict(ranks, "StallError", suspects=[1], tainted=False)
    for rank in range(2):
        saved = torch.load(run_nccl.folder / f"{rank}.pt", map_location="cpu")
        assert saved.eq(1).all(), "the saved weights are wrong"
    seen("both ranks saved 16 MB from before the stuck call")


def test_the_quarantine(run_pair, run_nccl, seen):
    def job(rank):
        weights, gradient = ones(1 << 22), ones(1 << 22)
        torch.save(weights, f"{rank}.pt")

        def step():
            dist.all_reduce(gradient)
            weights.copy_(gradient)
            weights.cpu()

        with pytest.raises(watchdog.StallError):
            stall(rank, step)
        for leak in (weights.cpu, weights[0].item, lambda: torch.save(weights, f"{rank}.pt")):
            with pytest.raises(watchdog.StallError, match="last checkpoint is intact"):
                leak()

    ranks = run_pair(job)
    assert_healthy(ranks)
    for rank in range(2):
        saved = torch.load(run_nccl.folder / f"{rank}.pt", map_location="cpu")
        assert saved.eq(1).all(), "the checkpoint is spoiled"
    seen("reads and saves were refused, and both checkpoints are whole")


@pytest.mark.parametrize("how", ["CUDA_LAUNCH_BLOCKING=1", "a full queue"])
def test_an_abort_during_a_launch_under(run_pair, run_nccl, seen, how):
    def job(rank):
        def launch_without_end():
            while True:
                dist.all_reduce(values)

        values = ones()
        stall(rank, launch_without_end)

    ranks = run_pair(job, env=variables_in(how))
    assert_told(ranks, run_nccl.folder, cause="stalled", suspects=[1])
    seen(f"{outcome(ranks, run_nccl.folder)}, with timeout={TIMEOUT}")


@pytest.mark.parametrize("then", ["before a call", "that is caught"])
def test_a_device_assert(run_pair, run_nccl, seen, then):
    is_standin = run_nccl.backend.is_standin

    def job(rank):
        def fail():
            if is_standin:
                ctypes.CDLL(None).standinFailDevice(DEVICE_ASSERT)
            else:
                values[beyond_the_end]

        values, beyond_the_end = ones(), torch.tensor([99]).cuda()
        warm_up()
        with until_the_error():
            if rank == 1 and then == "that is caught":
                with contextlib.suppress(RuntimeError):
                    fail()
                    torch.cuda.synchronize()
                hang()
            if rank == 1:
                fail()
            check_sum()

    ranks = run_pair(job, gone=[1])
    assert_verdict(ranks[:1], "PeerError", cause="crashed", suspects=[1], says=["assert"])
    seconds = float((run_nccl.folder / "0.seconds").read_text())
    seen(f"PeerError on the other rank after {seconds:.2f} s, with CUDA's text")


@pytest.mark.parametrize("size", BYTES)
@pytest.mark.parametrize("kind", ["size", "op"])
def test_a_mismatch_of(run_pair, run_nccl, seen, kind, size):
    def job(rank):
        warm_up()
        values = ones(BYTES[size] // 4 + (rank if kind == "size" else 0))
        with until_the_error():
            dist.broadcast(values, 1) if (kind, rank) == ("op", 1) else dist.all_reduce(values)
            watchdog.fence()

    ranks = run_pair(job)
    assert_verdict(ranks, "MismatchError", seq=4, tainted=True)
    seen(outcome(ranks, run_nccl.folder))


def test_a_mismatch_in_the_first_call(run_pair, run_nccl, seen):
    def job(rank):
        values = ones()
        with until_the_error():
            dist.broadcast(values, 1) if rank else dist.all_reduce(values)
            watchdog.fence()

    ranks = run_pair(job)
    assert_told(ranks, run_nccl.folder, cause="mismatch", seq=1)
    seen(outcome(ranks, run_nccl.folder))


def test_a_destroyed_subgroup(run_pair, seen):
    def job(rank):
        check_sum(group := dist.new_group())
        check_sum()
        if rank == 1:
            dist.destroy_process_group(group)
        else:
            with pytest.raises(watchdog.PeerError, match="rank 1 destroyed the group"):
                check_sum(group)
            watchdog.lift_quarantine()
        warm_up()

    assert_healthy(run_pair(job))
    seen("PeerError, and the default group went on")


def replay_alone(rank):
    warm_up()
    values = ones()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(values)
    try:
        stall(rank, lambda: (graph.replay(), values.cpu()))
    finally:
        graph.reset()  # NCCL's abort waits for that.


def mismatch(rank):
    warm_up()
    dist.all_reduce(ones(4 << rank))
    watchdog.fence()


def test_a_stuck_graph(run_pair, run_nccl, seen):
    def job(rank):
        replay_alone(rank)

    ranks = run_pair(job)
    assert_told(ranks, run_nccl.folder, cause="stalled", suspects=[1], op="all_reduce")
    seen(f"{outcome(ranks, run_nccl.folder)}, with timeout={TIMEOUT}")


@pytest.mark.parametrize("where", ["eager calls", "async calls", "the calls of a graph"])
def test_a_GPU_that_is_stuck_between(run_pair, seen, where):
    """Only torch's start events, or the nodes in the graph, tell which GPU it is."""

    def job(rank):
        def calls():
            for cycles in (0, rank * 10**12):
                torch.cuda._sleep(cycles)
                if work := dist.all_reduce(values, async_op=where != "eager calls"):
                    work.wait()

        warm_up()
        values, graph = ones(), torch.cuda.CUDAGraph()
        if "graph" in where:
            with torch.cuda.graph(graph):
                calls()
        meet()
        watchdog.enable(timeout=TIMEOUT)
        try:
            graph.replay() if "graph" in where else calls()
            torch.cuda.synchronize()
        finally:
            graph.reset()  # NCCL's abort waits for that.

    waiting = run_pair(job, gone=[1])[:1]
    assert_verdict(waiting, "StallError", suspects=[1], seq=5, says=["stuck in earlier work"])
    seen("StallError names that GPU, and the call that it never started")


@pytest.mark.parametrize("calls", ["eager calls", "replays"])
def test_a_stall_after_many(run_pair, seen, calls):
    """A reused event, or a count that a replay has left, would name the wrong call."""

    def job(rank):
        def three_calls():
            dist.all_reduce(values)
            dist.all_reduce(values, async_op=True).wait()
            dist.all_reduce(values)

        warm_up()
        values, graph = ones(), torch.cuda.CUDAGraph()
        if calls == "replays":
            with torch.cuda.graph(graph):
                three_calls()
        run = graph.replay if calls == "replays" else three_calls
        for _ in range(50):
            run()
            torch.cuda.synchronize()
        try:
            stall(rank, lambda: (run(), run(), values.cpu()))
        finally:
            graph.reset()  # NCCL's abort waits for that.

    assert_verdict(run_pair(job), "StallError", suspects=[1], seq=157)
    seen("StallError names the first call that the other rank did not make")


@pytest.mark.parametrize("fault", ["a mismatch", "a stuck graph"])
def test_recovery_from(run_pair, seen, fault):
    def job(rank):
        def init(attempt):
            prefixed = dist.PrefixStore(attempt, store)
            dist.init_process_group("nccl", store=prefixed, rank=rank, world_size=2)

        store = dist.FileStore("store", 2)
        init("first")
        with pytest.raises(watchdog.HangError):
            mismatch(rank) if fault == "a mismatch" else replay_alone(rank)
        dist.destroy_process_group()
        watchdog.enable()
        init("second")
        warm_up()
        watchdog.fence()
        dist.destroy_process_group()

    assert_healthy(run_pair(job, init=None))
    seen("a new group in the same processes gave the right sums")


def test_two_ranks_on_one_GPU(run_pair, run_nccl, seen):
    def job(rank):
        os.environ.pop("NCCL_HOSTID", None)  # It is what lets ranks share a GPU.
        torch.cuda.set_device(0)
        with until_the_error():
            dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
            check_sum()

    ranks = run_pair(job, init=None)
    assert_told(ranks, run_nccl.folder, cause="rendezvous", says=["same GPU", "set_device"])
    seen(outcome(ranks, run_nccl.folder))
