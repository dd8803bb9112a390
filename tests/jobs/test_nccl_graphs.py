"""Collectives inside CUDA graphs."""

import time

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import (
    assert_healthy,
    assert_verdict,
    at_line,
    check_sum,
    ones,
    set_torchs_timeout,
    warm_up,
)
from harness.order import meet


def reduce(tensor, group, form):
    if form == "async":
        dist.all_reduce(tensor, group=group, async_op=True).wait()
    elif form == "future":
        dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
    elif form == "block":
        with dist._coalescing_manager(group, tensor.device):
            dist.all_reduce(tensor, group=group)
    else:
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            dist.all_reduce(tensor, group=group)
        main.wait_stream(side)


def captured_sum(tensor):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    return graph


@pytest.mark.parametrize("form", ["async", "future", "block", "side stream"])
def test_the_stuck_call_of_several_in_a_graph_is_named(run_nccl, form):
    def job(rank):
        pair = dist.new_group([0, 1], group_desc="pair")
        warm_up()
        values, graph = ones(), torch.cuda.CUDAGraph()
        if rank < 2:
            warm_up(pair)
            with torch.cuda.graph(graph):
                reduce(values, pair, form)
                reduce(values, None, form)  # stuck
                reduce(values, pair, form)
        meet()  # Set-up and capture may outlast the timeout.
        watchdog.enable(timeout=2)
        if rank == 2:
            dist.all_reduce(values)
            dist.all_reduce(values)
            time.sleep(600)
        for _ in range(3):
            graph.replay()
        torch.cuda.synchronize()

    ranks = run_nccl(job)
    says = [at_line(job, "# stuck")]
    assert_verdict(ranks, "StallError", suspects=[2], group="default", seq=6, says=says)


@pytest.mark.parametrize("first", ["async", "future", "side stream"])
@pytest.mark.parametrize("then", ["block", "side stream"])
def test_a_call_whose_end_has_no_node_does_not_hide_the_next(run_nccl, first, then):
    def job(rank):
        warm_up()
        values, graph = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            reduce(values, None, first)
            if rank == 0:
                reduce(values, None, then)
        meet()
        watchdog.enable(timeout=2)
        graph.replay()
        torch.cuda.synchronize()
        time.sleep(600 * rank)

    assert_verdict(run_nccl(job, ranks=2), "StallError", suspects=[1], seq=5)


@pytest.mark.standin
@pytest.mark.parametrize(("form", "busy"), [("future", 1), ("side stream", 0)])
def test_calls_that_ended_before_a_gpu_got_stuck_in_a_graph_are_not_named(run_nccl, form, busy):
    def job(rank):
        warm_up()
        values, graph = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            reduce(values, None, form)
            torch.cuda._sleep((rank == busy) * 10**12)
            reduce(values, None, form)
        meet()
        watchdog.enable(timeout=2)
        graph.replay()
        torch.cuda.synchronize()

    stuck = run_nccl(job, ranks=2, gone=[busy])[1 - busy]
    assert_verdict([stuck], "StallError", suspects=[busy], seq=5, says=["stuck in earlier work"])


def test_a_replay_does_not_inherit_the_progress_of_the_last(run_nccl):
    def job(rank):
        warm_up()
        values, graph = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for form in ("async", "side stream", "block"):
                reduce(values, None, form)
        graph.replay()
        torch.cuda.synchronize()
        meet()
        watchdog.enable(timeout=2)
        time.sleep(600 * rank)
        graph.replay()
        torch.cuda.synchronize()

    assert_verdict(run_nccl(job, ranks=2), "StallError", suspects=[1], seq=7)


@pytest.mark.standin
def test_a_rank_may_leave_while_another_computes_after_its_graphs_last_call(run_nccl):
    def job(rank):
        warm_up()
        values, graph = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(values)
            torch.cuda._sleep(rank * 6 * 10**9)
        graph.replay()
        return values.tolist()

    ranks = run_nccl(job, ranks=2)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[2] * 4] * 2


@pytest.mark.parametrize(
    "how", ["left alone", pytest.param("conditional", marks=pytest.mark.standin)]
)
def test_replays_that_are_not_followed_are_no_mismatch(run_nccl, how):
    if how == "conditional" and not hasattr(torch.cuda.CUDAGraph, "begin_capture_to_if_node"):
        pytest.skip("this torch has no conditional nodes")

    def job(rank):
        watchdog.enable(cuda_graphs=how != "left alone")
        warm_up()
        values, graph, condition = ones(), torch.cuda.CUDAGraph(), ones(1, dtype=torch.bool)[0]
        if rank == 0:
            with torch.cuda.graph(graph):
                if how == "conditional":
                    graph.begin_capture_to_if_node(condition)
                dist.all_reduce(values)
                if how == "conditional":
                    graph.end_capture_to_conditional_node()
        for turn in range(2):
            graph.replay() if rank == 0 else dist.all_reduce(values)
            for size in range(1, 40):
                dist.all_reduce(ones(size))
            watchdog.fence()
            watchdog.disable()
            meet(f"off {turn}")
            watchdog.enable()
        return values.tolist()

    ranks = run_nccl(job, ranks=2, enable=None)
    assert [(rank.error, rank.value) for rank in ranks] == [(None, [4] * 4)] * 2


@pytest.mark.standin
def test_a_driver_that_cannot_launch_our_nodes_gets_none(run_nccl):
    def job(rank):
        warm_up()
        values = ones()
        captured_sum(values).replay()
        return values.tolist()

    ranks = run_nccl(job, ranks=2, env={"FAKE_GRAPHS_REFUSE_WRITES": "1"})
    assert_healthy(ranks)
    assert ranks[0].value == [2] * 4


def test_a_capture_survives_disable_after_an_async_call(run_nccl):
    def job(rank):
        warm_up()
        values, graph = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            reduce(values, None, "async")
            watchdog.disable()
        graph.replay()
        return values.tolist()

    assert [rank.value for rank in run_nccl(job, ranks=2)] == [[2] * 4] * 2


def test_ranks_that_replay_different_graphs_are_a_mismatch(run_nccl):
    def job(rank):
        warm_up()
        tensors = [ones(11), ones(22)]
        graphs = [captured_sum(tensor) for tensor in tensors]
        graphs[rank == 2].replay()
        torch.cuda.synchronize()
        warm_up()

    assert_verdict(run_nccl(job), "MismatchError", suspects=[2], seq=4, says=["11", "22"])


def test_a_replay_may_meet_an_eager_call(run_nccl):
    def job(rank):
        warm_up()
        values = ones()
        graph = captured_sum(values) if rank == 0 else None
        for _ in range(5):
            graph.replay() if graph else dist.all_reduce(values)
        watchdog.fence()
        del graph
        warm_up()
        dist.destroy_process_group()
        return values.tolist()

    ranks = run_nccl(job, ranks=2, enable={"timeout": 20})
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[32] * 4] * 2


def test_a_capture_survives_calls_in_flight_and_a_warning(run_nccl):
    def job(rank):
        other = dist.new_group()
        warm_up()
        warm_up(other)
        values, early, graph = ones(), ones(), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        if rank == 1:
            time.sleep(1)
        work = dist.all_reduce(early, group=other, async_op=True)
        with torch.cuda.stream(stream):  # torch.cuda.graph would first wait for that call.
            graph.capture_begin()
            dist.all_reduce(values)
            time.sleep(1.5)
            graph.capture_end()
        work.wait()
        graph.replay()
        return values.tolist() + early.tolist()

    ranks = run_nccl(job, ranks=2, enable={"warn_after": 0.3})
    assert_healthy(ranks)
    assert ranks[0].value == [2] * 8


def test_a_graph_outlives_the_watchdog_and_can_be_captured_again(run_nccl):
    def job(rank):
        warm_up()
        values = ones()
        graph = captured_sum(values)
        graph.replay()
        torch.cuda.synchronize()
        graph.reset()
        with torch.cuda.graph(graph):
            torch.cuda._sleep(1)
        if rank == 0:
            graph.replay()  # It holds no collective any more.
        graph = captured_sum(values)
        watchdog.fence()
        watchdog.disable()
        graph.replay()
        watchdog.enable(timeout=20)
        graph.replay()
        check_sum()
        return values.tolist()

    ranks = run_nccl(job, ranks=2, enable={"timeout": 20})
    assert_healthy(ranks)
    assert ranks[0].value == [8] * 4


def test_by_default_a_late_replay_only_warns(run_nccl):
    def job(rank):
        warm_up()
        values = ones()
        graph = captured_sum(values)
        set_torchs_timeout(1)
        check_sum()
        time.sleep(2 * rank)
        graph.replay()
        return values.tolist()

    ranks = run_nccl(job, ranks=2, enable={"warn_after": 0.5})
    assert_healthy(ranks)
    assert any("rank 1" in rank.log for rank in ranks)


def test_a_call_behind_a_stuck_replay_keeps_torchs_deadline(run_nccl):
    def job(rank):
        warm_up()
        values = ones()
        graph = captured_sum(values)
        set_torchs_timeout(1)
        time.sleep(600 * rank)
        graph.replay()
        dist.all_reduce(values)
        values.tolist()

    ranks = run_nccl(job, ranks=2)
    assert_verdict(ranks, "StallError", suspects=[1])


@pytest.mark.standin
def test_a_graph_that_holds_up_the_abort_does_not_hold_up_the_error(run_nccl):
    def job(rank):
        warm_up()
        values = ones()
        graph = captured_sum(values)
        meet()
        watchdog.enable(timeout=2)
        time.sleep(600 * rank)
        graph.replay()
        values.tolist()

    ranks = run_nccl(job, ranks=2)
    assert [rank.error for rank in ranks] == ["StallError"] * 2
    assert all(rank.code in (1, 75) for rank in ranks)
