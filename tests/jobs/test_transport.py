"""Calls that match and still do not complete."""

import os
import socket

import pytest
import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, ones, own_sockets, warm_up
from harness.order import meet, time_out_soon, wait_for_log


def deaf_group():
    """A group whose connections stay open, but never wake their reader for a small message."""
    warm_up()
    meet("connected")
    older = dict(own_sockets())
    group = dist.new_group(group_desc="deaf")
    check_sum(group)
    meet("checked")
    for name, fd in own_sockets():
        if name not in older:
            with socket.socket(fileno=os.dup(fd)) as link:
                link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 30_000)
    meet("deaf")
    return group


def test_a_collective_that_all_made_blames_no_rank_and_names_the_hosts(run_gloo):
    def job(rank):
        group = deaf_group()
        time_out_soon(2)
        check_sum(group)

    says = ["try the network first", f"Hosts: {socket.gethostname()}", "doctor"]
    ranks = run_gloo(job)
    assert_verdict(ranks, "TransportError", suspects=[], group="deaf", seq=2, says=says)


def test_it_is_logged_long_before_torchs_timeout(run_gloo):
    def job(rank):
        dist.all_reduce(ones(), group=deaf_group(), async_op=True)
        wait_for_log("every member made the same call and it does not complete")
        verdicts = int(watchdog.last_report() is not None)
        meet()
        os._exit(verdicts)

    assert [rank.code for rank in run_gloo(job, 2, enable={"warn_after": 1})] == [0, 0]


def test_a_message_that_does_not_arrive_is_no_deadlock(run_gloo):
    def job(rank):
        group = deaf_group()
        time_out_soon(2)
        dist.recv(ones(), 0, group) if rank else dist.send(ones(), 1, group)

    ranks = run_gloo(job, 2)
    assert_verdict(ranks, "TransportError", says=["from rank 0 to rank 1 has not arrived"])


@pytest.mark.preload("torch._dynamo")
def test_a_step_is_skipped_and_its_group_gets_new_connections(run_gloo):
    def job(rank):
        model, group, causes = torch.nn.Linear(1, 1), deaf_group(), []
        optimizer = torch.optim.SGD(model.parameters())
        for timeout in (2, 60):
            watchdog.enable(timeout=timeout)
            meet(f"timeout{timeout}_")
            with watchdog.step(model, optimizer) as step:
                check_sum(group)
            causes.append(step.cause and step.cause.partition(":")[0])
        return causes

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [["TransportError", None]] * 2
