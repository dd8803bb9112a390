"""Jobs that keep waiting for some rank. Each trains until it is told the right cause, because on a
busy machine a first look may see too little."""

import gc
import itertools
import json
import logging
import os
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import watchdog
from harness import assert_healthy, at_line, check_sum, folder, ones, warm_up
from harness.order import job_log, meet, post, wait_for, wait_until, wait_until_blocked
from harness.webhook import Webhook

SOON = {"warn_after": 2}
LIMIT = 200  # After each look that sees too little, the watchdog waits longer before the next.


def slowdowns_in(log):
    """Leaves out the warnings of long waits on a busy machine, which quote the job's lines."""
    return "\n".join(re.findall(r"\d+% of \w+ time waiting for .*", log))


def until_told(words):
    """Yields step numbers until a slowdown has the words. All ranks stop at the same step."""
    for step in itertools.count():
        yield step
        is_untold = words not in slowdowns_in(job_log())
        votes = torch.tensor([int(is_untold)]).to(os.environ["JOB_DEVICE"])
        dist.all_reduce(votes)
        if votes.item() == 0:
            return


def test_a_slow_loader_is_told_once_to_the_log_and_the_webhook_and_shown_in_status(run_gloo):
    def job(rank):
        class Photos:
            def __len__(self):
                return 10_000

            def __getitem__(self, index):
                time.sleep(0.25 if rank == 1 else 0)
                return index

        records = []
        logging.getLogger("collective_watchdog").addFilter(lambda it: records.append(it) or True)
        batches = iter(DataLoader(Photos(), num_workers=rank % 2))
        for _ in until_told("DataLoader"):
            next(batches)
        status = watchdog.status()
        for _ in range(16):  # This leaves time for a second look, which must stay silent.
            next(batches)
            check_sum()
        assert watchdog.last_report() is None
        told = [it for it in records if "DataLoader" in slowdowns_in(it.getMessage())]
        return status, [(it.event, it.report["cause"]) for it in told]

    def is_about_loader(post):
        return post["event"] == "slowdown" and "DataLoader" in post["text"]

    with Webhook() as hook:
        ranks = run_gloo(job, enable=SOON | {"webhook": hook.url}, limit=LIMIT)
        assert_healthy(ranks)
        report = wait_until(lambda: next(filter(is_about_loader, hook.posts), None))["report"]
    status, events = ranks[0].value
    assert events == [["slowdown", "slow"]]
    (slowdown,) = report["slowdowns"]
    assert (report["suspects"], report["ends_job"]) == ([1], False)
    assert (slowdown["cause"], slowdown["waiting_ranks"]) == ("dataloader", [0, 2])
    assert f"is in its DataLoader (worker at {at_line(job, 'time.sleep')})" in slowdown["text"]
    assert status["slowdowns"][0]["ranks"] == [status["straggler"]["rank"]] == [1]


def test_garbage_collection_is_named_though_no_stack_shows_it(run_gloo):
    def job(rank):
        class Slow:
            def __del__(self):
                time.sleep(0.2)

        for _ in until_told("rank 1, which is collecting garbage"):
            if rank == 1:
                cycle = Slow()
                cycle.own = cycle
                del cycle
                gc.collect(0)
        callbacks = len(gc.callbacks)
        watchdog.disable()
        assert len(gc.callbacks) == callbacks - 1

    assert_healthy(run_gloo(job, 2, enable=SOON, limit=LIMIT))


def test_a_pause_that_moves_between_ranks_is_found_through_ddps_backward_pass(run_gloo):
    def job(rank):
        def upload():
            time.sleep(0.2)

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in until_told("ranks 0-1 in turn, each of which is in upload"):
            if step % 2 == rank:
                upload()
            model(torch.ones(2)).sum().backward()

    assert_healthy(run_gloo(job, 2, enable=SOON, limit=LIMIT))


@pytest.mark.parametrize(
    ("late", "wrong"), list(itertools.permutations(["its GPU is slower", "which is in prepare"]))
)
def test_a_late_kernel_is_blamed_on_the_gpu_only_if_the_host_was_on_time(run_nccl, late, wrong):
    def job(rank):
        def prepare():
            time.sleep(0.3)

        for _ in until_told(late):
            if rank == 1:
                torch.cuda._sleep(3 * 10**8) if "GPU" in late else prepare()

    ranks = run_nccl(job, 2, enable=SOON, limit=LIMIT)
    assert_healthy(ranks)
    assert wrong not in slowdowns_in(ranks[0].log)


@pytest.mark.preload("torch._dynamo")
def test_a_wait_for_the_vote_on_a_step_counts_as_waiting(run_gloo):
    def job(rank):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(30):
            with watchdog.step(model, optimizer):
                time.sleep(0.1 * rank)
        status = watchdog.status()
        meet()
        return status["ranks"]

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    assert ranks[0].value[0]["wait_share"] > 0.2


def test_a_trace_and_a_report_show_who_waited_for_whom(run_gloo):
    def job(rank):
        warm_up()
        if rank == 1:
            wait_until_blocked(0, collectives=4)
            time.sleep(0.5)
        dist.barrier()
        meet("waited")
        if rank == 0:
            trace = folder() / "trace.json"
            status = ["-m", "watchdog._cli", "status", "--trace", trace, str(os.getpid())]
            subprocess.run([sys.executable, *status], check=True, timeout=50)
            post("traced")
        wait_for("traced")
        dist.broadcast(ones(), 0) if rank else dist.barrier()

    ranks = run_gloo(job, 2)
    events = json.loads((run_gloo.folder / "trace.json").read_text())["traceEvents"]
    first, last = (it for it in events if it["name"].startswith("barrier at test_slowdowns.py"))
    wait = events[events.index(first) + 1]
    assert (first["pid"], last["pid"], wait["name"]) == (1, 2, "waiting for rank 1")
    assert (wait["ts"], wait["ts"] + wait["dur"]) == (first["ts"], last["ts"])
    timelines = {party["ranks"][0]: party["timeline"] for party in ranks[0].report["parties"]}
    assert [call["op"] for call in timelines[0]] == ["all_reduce"] * 3 + ["barrier"] * 2
    assert (timelines[0][3]["waited_for"], timelines[1][3]["waited_for"]) == (1, None)
