"""A debugger holds the job's clocks only while somebody can type into it."""

import os
import pdb
import socket
import threading

import pytest
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, ones, warm_up
from harness.order import post, wait_for, wait_for_log


def on_a_terminal():
    keyboard, terminal = os.openpty()
    os.dup2(terminal, 0)
    return pdb.Pdb(), keyboard


def on_a_pipe():
    pipe, keyboard = os.pipe()
    os.dup2(pipe, 0)
    return pdb.Pdb(), keyboard


def on_a_launchers_socket():
    own, launchers = socket.socketpair()
    os.dup2(own.detach(), 0)
    return pdb.Pdb(), launchers.detach()


def on_a_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        stream = server.accept()[0].makefile("rw")
    return pdb.Pdb(stdin=stream, stdout=stream), client.detach()


def job_with_a_prompt(attach):
    name = attach.__name__

    def job(rank):
        def resume():
            wait_for_log("rank 1 is stopped in a debugger", 3)  # well past the timeout
            os.write(keyboard, b"continue\n")

        warm_up()
        watchdog.enable(timeout=1, warn_after=0.6)
        if rank == 1:
            debugger, keyboard = globals()[name]()
            debugger.preloop = lambda: post("prompt")
            threading.Thread(target=resume, daemon=True).start()
            debugger.set_trace()
        else:
            wait_for("prompt")  # Until its prompt, rank 1 is merely late.
        dist.all_reduce(ones())
        warm_up()

    return job


@pytest.mark.parametrize("attach", [on_a_terminal, on_a_connection])
def test_a_rank_in_a_debugger_is_reported_and_does_not_time_out(run_gloo, attach):
    assert_healthy(run_gloo(job_with_a_prompt(attach), 2))


@pytest.mark.parametrize("attach", [on_a_pipe, on_a_launchers_socket])
def test_a_prompt_that_nobody_can_type_into_times_out(run_gloo, attach):
    assert_verdict(run_gloo(job_with_a_prompt(attach), 2), "StallError", suspects=[1])
