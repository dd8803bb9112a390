"""Jobs that the watchdog must leave alone."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import watchdog
from harness import assert_healthy, check_sum, ones, own_gpu, set_torchs_timeout
from harness.order import meet


def test_healthy_forms_of_call(run_pair, seen):
    def job(rank):
        check_sum()
        watchdog.enable(timeout=10)
        dist.all_reduce(later := ones(), async_op=True).wait()
        with dist._coalescing_manager(device=own_gpu()):
            dist.all_reduce(joined := ones())
        dist.all_gather_into_tensor(gathered := ones(8), later)
        dist.reduce_scatter_tensor(scattered := ones(), gathered)
        dist.all_to_all_single(swapped := ones(), scattered)
        dist.broadcast(sent := joined if rank == 0 else ones(), 0)
        dist.send(swapped, 1) if rank == 0 else dist.recv(swapped, 0)
        batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, ones(), 1 - rank)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(swapped)
        graph.replay()
        dist.barrier()
        watchdog.fence()
        results = swapped.tolist() + batch[1].tensor.tolist()
        del graph
        dist.destroy_process_group()
        return results

    ranks = run_pair(job)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[8] * 4 + [2] * 4] * 2
    seen("right results and no alarm: sync, async, coalesced, transfers, a graph")


@pytest.mark.parametrize("kind", ["several streams", "a conditional node", "cuda_graphs=False"])
def test_a_healthy_graph_with(run_pair, seen, kind):
    is_conditional = kind == "a conditional node"
    if is_conditional and not hasattr(torch.cuda.CUDAGraph, "begin_capture_to_if_node"):
        pytest.skip("unsupported even without the watchdog: this torch has no conditional nodes")

    def job(rank):
        check_sum()
        values, graph, condition = ones(), torch.cuda.CUDAGraph(), ones(1, dtype=torch.bool)[0]
        with torch.cuda.graph(graph):
            dist.all_reduce(values, async_op=True).get_future().wait()
            if is_conditional:
                graph.begin_capture_to_if_node(condition)
                dist.all_reduce(values)
                graph.end_capture_to_conditional_node()
            else:
                side, main = torch.cuda.Stream(), torch.cuda.current_stream()
                side.wait_stream(main)
                with torch.cuda.stream(side):
                    dist.all_reduce(values)
                main.wait_stream(side)
            dist.broadcast(values, 0, async_op=True).wait()
        graph.replay()
        graph.replay()
        return values.tolist()

    if is_conditional and any(rank.error for rank in run_pair(job, enable=None)):
        pytest.skip("unsupported even without the watchdog: NCCL fails in a conditional node")
    ranks = run_pair(job, enable={"timeout": 10, "cuda_graphs": kind != "cuda_graphs=False"})
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[16] * 4] * 2
    seen("right results and no alarm in two replays")


@pytest.mark.parametrize("events", ["reused", "destroyed"])
def test_a_capture_while_shared_events_are(run_pair, seen, events):
    """The watchdog's thread queries torch's events, and lets go of them, during the capture."""

    def job(rank):
        check_sum()
        values, graph = ones(), torch.cuda.CUDAGraph()
        torch.cuda._sleep(10**9)
        for _ in range(5):
            dist.all_reduce(ones())
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()  # Unlike torch.cuda.graph, this does not wait for the GPU.
            time.sleep(3)
            dist.all_reduce(values)
            graph.capture_end()
        graph.replay()
        return values.tolist()

    ranks = run_pair(job, env={"TORCH_NCCL_CUDA_EVENT_CACHE": str(int(events == "reused"))})
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[2] * 4] * 2
    seen("the capture survives, and its replay gives the right sums")


def test_the_memory_of_a_queued_call(run_pair, seen):
    def job(rank):
        check_sum()
        before = torch.cuda.memory_allocated()
        torch.cuda._sleep(4 * 10**9)
        dist.all_reduce(torch.empty(1 << 18, device="cuda"))
        dist.all_reduce(torch.empty(1 << 18, device="cuda"), async_op=True).wait()
        time.sleep(0.3)  # The watchdog takes hold of the calls' events meanwhile.
        return torch.cuda.memory_allocated() - before, torch.cuda.current_stream().query()

    ranks = run_pair(job)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[0, False]] * 2
    seen("its tensors are freed while the watchdog holds its events")


def test_healthy_DDP(run_pair, nccl, seen):
    def job(rank):
        model = DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(50):
            optimizer.zero_grad()
            model(torch.full((8, 64), rank + 1.0).cuda()).sum().backward()
            optimizer.step()
        watchdog.fence()
        return model.module.weight.grad[0].tolist()

    ranks = run_pair(job)
    assert_healthy(ranks)
    if nccl.is_standin:
        seen("no alarm in 50 steps; the stand-in computes no gradients")
    else:
        assert [rank.value for rank in ranks] == [[12] * 64] * 2
        seen("no alarm in 50 steps, and the right gradients")


def test_a_late_first_barrier(run_pair, nccl, seen):
    def job(rank):
        meet("start")
        dist.init_process_group("nccl", device_id=own_gpu())
        set_torchs_timeout(3, after=dist.new_group())
        time.sleep(6 * rank)
        dist.barrier()  # NCCL connects the ranks only now.
        check_sum()

    # The older backend has no deadline for that. nccl2 has, unless ours replaces it.
    enable = {"timeout": 30} if nccl.is_nccl2 else {}
    assert_healthy(run_pair(job, init=None, enable=enable))
    seen("no alarm, with a rank 6 s late; torch's timeout is 3 s" + ", ours 30 s" * bool(enable))
