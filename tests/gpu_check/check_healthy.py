"""Jobs that the watchdog must leave alone."""

import time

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
