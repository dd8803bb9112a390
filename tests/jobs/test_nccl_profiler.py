"""NCCL calls that bypass torch, made through ctypes as vLLM and SGLang make them."""

import ctypes
import os

import pytest
import torch

import watchdog
from harness import assert_healthy, at_line, folder, ones, warm_up
from harness.order import meet, post, wait_for, wait_for_log

PROFILED = {"nccl_profiler": True, "warn_after": 1}


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class Nccl:
    def __init__(self, rank, size):
        # A preloaded stand-in comes first, and hands each call to the real library.
        self.library = ctypes.CDLL(None if "LD_PRELOAD" in os.environ else "libnccl.so.2")
        self.handle, unique = ctypes.c_void_p(), UniqueId()
        if rank == 0:
            assert self.library.ncclGetUniqueId(ctypes.byref(unique)) == 0
            (folder() / "id").write_bytes(bytes(unique))
            post("id")
        wait_for("id")
        unique = UniqueId.from_buffer_copy((folder() / "id").read_bytes())
        assert self.library.ncclCommInitRank(ctypes.byref(self.handle), size, unique, rank) == 0

    def all_reduce(self, tensor):
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert self.library.ncclAllReduce(data, data, count, 7, 0, self.handle, stream) == 0

    def destroy(self):
        assert self.library.ncclCommDestroy(self.handle) == 0


@pytest.mark.parametrize(("calls_before", "init"), [(0, None), (3, None), (3, {})])
def test_a_missing_rank_is_named_with_its_line_and_nothing_is_ended(run_nccl, calls_before, init):
    def job(rank):
        nccl, tensors = Nccl(rank, 3), [ones() for _ in range(calls_before + 3)]
        for step, tensor in enumerate(tensors):
            if step == calls_before:  # Only now: a slow start would draw warnings of its own.
                torch.cuda.synchronize()
                meet()
                watchdog.enable(**PROFILED, timeout=0.5 if rank == 1 else 30)
            if (rank, step) == (1, calls_before):
                wait_for_log("only warns")  # elsewhere
            nccl.all_reduce(tensor)
        assert [tensor.tolist() for tensor in tensors] == [[3] * 4] * len(tensors)
        nccl.destroy()

    ranks = run_nccl(job, enable={"nccl_profiler": True}, init=init)
    assert_healthy(ranks)
    log = ranks[0].log
    assert "watchdog: rank 1 is still at" in log
    assert f"(collective #{calls_before + 1}, group nccl-" in log
    assert at_line(job, "# elsewhere") in log
    assert at_line(job, "nccl.all_reduce(tensor)") in log


@pytest.mark.standin
def test_sizes_that_differ_draw_a_warning(run_nccl):
    def job(rank):
        Nccl(rank, 2).all_reduce(tensor := ones(4 + rank))
        wait_for_log("where rank 1 called all_reduce(float32[5])")
        return tensor.numel()

    ranks = run_nccl(job, 2, enable=PROFILED, init=None, env={"FAKE_MISMATCH_COMPLETES": "1"})
    assert_healthy(ranks)
    assert "rank 0 called all_reduce(float32[4]) where rank 1" in ranks[0].log


def test_an_idle_communicator_is_silent_and_torchs_calls_count_once(run_nccl):
    def job(rank):
        nccl = Nccl(rank, 2)
        nccl.all_reduce(tensor := ones())
        tensor.tolist()
        warm_up()
        watchdog.enable(**PROFILED)  # Only now: a slow start would draw warnings of its own.
        if rank == 1:
            wait_for_log("has waited", 2)
        warm_up()
        meet()
        nccl.destroy()

    ranks = run_nccl(job, 2, enable={"nccl_profiler": True})
    assert_healthy(ranks)
    assert "(collective #4, default group)" in ranks[0].log
    assert "group nccl-" not in ranks[0].log + ranks[1].log


def test_it_is_off_by_default_and_yields_to_the_users_plugin(run_gloo):
    def job(rank):
        name, seen = "NCCL_PROFILER_PLUGIN", []
        for step in (
            watchdog.enable,
            lambda: watchdog.enable(nccl_profiler=True),
            watchdog.disable,
        ):
            step()
            seen.append(name in os.environ)
        os.environ[name] = "inspector"
        watchdog.enable(nccl_profiler=True)
        watchdog.disable()
        return seen, os.environ[name]

    (rank,) = run_gloo(job, 1)
    assert rank.value == [[False, True, False], "inspector"]
    assert rank.log.count("NCCL takes one profiler plugin") == 1
