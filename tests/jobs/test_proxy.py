"""The Work that a watched call returns behaves as torch's own."""

import contextlib
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import watchdog
from harness import assert_healthy, assert_verdict, ones, warm_up
from harness.order import post, wait_for, wait_until


def attempt(call):
    try:
        return repr(call())
    except (RuntimeError, ValueError) as error:
        return type(error).__name__


def test_every_method_answers_as_it_does_without_the_watchdog(run):
    def job(rank):
        calls = {
            "all_reduce": lambda: dist.all_reduce(ones(), async_op=True),
            "all_gather": lambda: dist.all_gather([ones(), ones()], ones(), async_op=True),
            "reduce_scatter": lambda: dist.reduce_scatter_tensor(ones(2), ones(), async_op=True),
            "barrier": lambda: dist.barrier(async_op=True),
            "transfer": lambda: dist.irecv(ones(), 0) if rank else dist.isend(ones(), 1),
        }

        def answers(work):
            waited = work.wait()
            watchdog.fence()
            methods = [work.is_completed, work.is_success, work._source_rank]
            methods += [lambda: len(work.result()), lambda: len(work.get_future().wait())]
            methods += [lambda: dist.Work.unbox(work.boxed()).is_completed()]
            return [type(work).__name__, waited, *map(attempt, methods)]

        plain = {name: answers(call()) for name, call in calls.items()}
        watchdog.enable()
        assert {name: answers(call()) for name, call in calls.items()} == plain

    assert_healthy(run(job, 2, enable=None))


def test_polling_futures_and_source_ranks(run_gloo):
    def job(rank):
        if rank == 1:
            wait_for("looked")
        work = dist.all_reduce(ones(), async_op=True)
        doubled = work.get_future().then(lambda done: done.value()[0] * 2)
        if rank == 0:
            assert not work.is_completed() and not doubled.done()
            post("looked")
        wait_until(work.is_completed)
        assert doubled.wait().tolist() == [4] * 4
        dist.send(ones(), 0) if rank else None
        assert rank or dist.recv(ones()) == 1

        values = ones()
        gone = weakref.ref(values)
        dist.all_reduce(values, async_op=True).get_future().wait()
        del values
        wait_until(lambda: gone() is None, 10)

    assert_healthy(run_gloo(job, 2))


def test_functional_and_compiled_collectives_leave_the_registry_empty(run_gloo):
    def job(rank):
        def summed(values):
            return functional.all_reduce(values, "sum", dist.group.WORLD) + 1

        registered = torch._C._distributed_c10d._get_work_registry_size
        assert summed(ones()).tolist() == [3] * 4
        assert (
            torch.compile(summed, backend="aot_eager", fullgraph=True)(ones()).tolist() == [3] * 4
        )
        with functional.allow_inflight_collective_as_graph_input_ctx():
            values = ones()
            dist.all_reduce(values, async_op=True)
            assert registered() == 1
            functional.wait_tensor(values)
            assert values.tolist() == [2] * 4
            dist.all_reduce(values, async_op=True).wait()
        assert registered() == 0
        assert watchdog.status()["ranks"][rank]["collectives"] <= 4

    assert_healthy(run_gloo(job, 2))


def test_meta_tensors_are_not_counted_and_inference_mode_is(run):
    def job(rank):
        if rank == 0:
            with contextlib.suppress(NotImplementedError):  # Torch 2.9 has no kernel for it.
                dist.all_reduce(torch.ones(4, device="meta"))
        with torch.inference_mode():
            warm_up()
            dist.all_reduce(ones()) if rank else dist.broadcast(ones(), 0)
            warm_up()

    assert_verdict(run(job), "MismatchError", suspects=[0], seq=4)


def test_the_profiler_sees_the_same_events(run_gloo):
    def job(rank):
        def events():
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
                warm_up()
            return sorted(each.name for each in seen.events() if "reduce" in each.name)

        plain = events()
        watchdog.enable()
        assert events() == plain != []

    assert_healthy(run_gloo(job, 1, enable=None))


def test_a_ddp_comm_hook_averages_gradients_and_passes_a_verdict_on(run_gloo):
    def job(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        for _ in range(3):
            model.zero_grad()
            model(ones() * rank).sum().backward()
            assert model.module.weight.grad.tolist() == [[0.5] * 4]
        with pytest.raises(RuntimeError, match="rank 0 called barrier"):
            model(ones()).sum().backward() if rank else dist.barrier()
        assert watchdog.last_report().cause == "mismatch"

    assert_healthy(run_gloo(job, 2))
