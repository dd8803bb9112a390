"""The CUDA calls that the watchdog adds to the job's thread, which docs/gpu.md lists."""

import ctypes
import statistics
import time

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, ones, warm_up
from harness.order import meet, post, wait_for, wait_for_log

pytestmark = pytest.mark.standin

# Each row has the events that are added on nccl2, on the older backend, and on an nccl2 that cannot
# share its own. The capture queries and the memory operations follow.
ADDED = {
    "sync": (0, 1, 2, 0, 0),
    "async": (0, 1, 2, 0, 0),
    "send or recv": (0, 1, 2, 0, 0),
    "batch": (0, 1, 2, 0, 0),
    "coalesced": (1, 1, 2, 0, 0),
    "side stream": (0, 1, 2, 1, 0),
    "replay": (2, 2, 2, 0, 1),
}


def shares_both_events(backend):
    return backend.is_nccl2 and "2.15" <= torch.__version__ < "2.17"


def counted(action):
    count = ctypes.CDLL(None).standinCount
    before = [count(kind) for kind in range(3)]
    action()
    return [count(kind) - earlier for kind, earlier in enumerate(before)]


def usual_counts(rank):
    values, others, side = ones(), ones(), torch.cuda.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(values)
        dist.all_reduce(values)

    def batch():
        transfers = (
            dist.P2POp(dist.isend, values, 1 - rank),
            dist.P2POp(dist.irecv, others, 1 - rank),
        )
        for work in dist.batch_isend_irecv(list(transfers)):
            work.wait()

    def on_side_stream():
        with torch.cuda.stream(side):
            dist.all_reduce(values)

    actions = {
        "sync": lambda: dist.all_reduce(values),
        "async": lambda: dist.all_reduce(values, async_op=True).wait(),
        "send or recv": lambda: (dist.recv if rank else dist.send)(values, 1 - rank),
        "batch": batch,
        "coalesced": lambda: dist.group.WORLD.allreduce_coalesced([values, others]).wait(),
        "side stream": on_side_stream,
        "replay": graph.replay,
    }
    found = {}
    for name, action in actions.items():
        samples = []
        for _ in range(7):  # A first call connects, and torch's own thread may hold a lock.
            samples.append(counted(action))
            torch.cuda.synchronize()
        found[name] = [statistics.median(each) for each in zip(*samples, strict=True)]
    return found


def test_the_cuda_calls_that_are_added_to_each_kind_of_call(run_nccl, nccl):
    def job(rank):
        warm_up()
        stock = usual_counts(rank)
        meet("off")
        watchdog.enable()
        watched = usual_counts(rank)
        return {
            name: [on - off for on, off in zip(watched[name], stock[name], strict=True)]
            for name in stock
        }

    ranks = run_nccl(job, ranks=2, enable=None)
    assert_healthy(ranks)
    column = 0 if shares_both_events(nccl) else 2 if nccl.is_nccl2 else 1
    expected = {name: [row[column], *row[3:]] for name, row in ADDED.items()}
    assert [rank.value for rank in ranks] == [expected] * 2


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_the_nodes_that_are_added_to_a_graph(run_nccl, cuda_graphs):
    def job(rank):
        warm_up()
        values, received, whole = ones(), ones(), ones(8)
        only_to_self = [4, 0] if rank == 0 else [0, 4]

        def capture(action):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                for _ in range(3):
                    action()

        def block():
            with dist._coalescing_manager(device=values.device):
                dist.all_reduce(values)
                dist.all_reduce(whole)

        actions = [
            lambda: dist.all_reduce(values),  # The first capture also has the two trial writes.
            lambda: dist.all_reduce(values),
            lambda: dist.all_gather_into_tensor(whole, values, async_op=True).wait(),
            lambda: dist.reduce_scatter_tensor(values, whole),
            lambda: dist.all_to_all_single(received, values),
            lambda: dist.all_to_all_single(received, values, only_to_self, only_to_self),
            lambda: dist.broadcast(values, 0),
            block,
        ]
        return [counted(lambda action=action: capture(action))[2] for action in actions]

    ranks = run_nccl(job, ranks=2, enable={"cuda_graphs": cuda_graphs})
    assert_healthy(ranks)
    assert ranks[0].value == ([5, 3, 3, 3, 3, 6, 6, 6] if cuda_graphs else [0] * 8)


def test_an_event_that_torch_records_again_is_not_taken_for_the_earlier_call(run_nccl):
    def job(rank):
        warm_up()
        values = ones()
        meet()
        watchdog.enable(timeout=4)
        for _ in range(20):
            dist.all_reduce(values)
            torch.cuda.synchronize()
        time.sleep(600 * rank)
        for _ in range(20):
            dist.all_reduce(values)
        torch.cuda.synchronize()

    assert_verdict(run_nccl(job, ranks=2), "StallError", suspects=[1], seq=24)


def test_a_call_that_queues_behind_a_slow_one_gets_an_event_for_its_arrival(run_nccl, nccl):
    def job(rank):
        warm_up()
        watchdog.enable(warn_after=0.5)  # A warning of a slow warm-up would end the wait below.
        values = ones()
        if rank == 1:
            wait_for("counted")
        works = []

        def events():
            return counted(lambda: works.append(dist.all_reduce(values, async_op=True)))[0]

        counts = [events()]
        if rank == 0:
            wait_for_log("all_reduce")
        counts.append(events())
        post("counted")
        torch.cuda.synchronize()
        return counts[1] - counts[0]

    added = run_nccl(job, ranks=2)[0].value
    assert added == shares_both_events(nccl)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_that_is_still_queued_keeps_no_tensor_alive(run_nccl, async_op):
    def job(rank):
        warm_up()
        first = torch.empty(1 << 18, device="cuda")
        dist.all_reduce(first)  # NCCL may connect for a new size, and would wait for the peer.
        torch.cuda.synchronize()
        if rank == 1:
            wait_for("measured")  # Rank 0's call cannot end before then.
        before = torch.cuda.memory_allocated()
        if rank == 0:
            torch.cuda._sleep(10**9)
        if work := dist.all_reduce(torch.empty(1 << 18, device="cuda"), async_op=async_op):
            work.wait()
        del work
        time.sleep(0.3)  # The poller takes hold of the call's events meanwhile.
        measured = torch.cuda.memory_allocated() - before, torch.cuda.current_stream().query()
        post("measured")
        torch.cuda.synchronize()
        return measured

    watched, stock = (run_nccl(job, ranks=2, enable=enable) for enable in ({}, None))
    assert watched[0].value == stock[0].value == [0, False]
    assert watched[1].value[0] == stock[1].value[0] == 0
