"""Who was to host the store, and where the processes are that have not joined."""

import pytest
import torch.distributed as dist

import watchdog
from harness import assert_healthy, at_line
from harness.order import meet, wait_for_log
from watchdog._build import load_native


def test_a_live_process_that_has_not_joined_is_shown_where_it_is(run_gloo):
    def job(rank):
        meet()
        if rank == 1:
            wait_for_log("in no process group")
        watchdog.enable(warn_after=1)
        dist.init_process_group("gloo")
        meet("joined")  # Gloo's set-up fails on a rank whose peer has already left.

    ranks = run_gloo(job, 2, init=None)
    assert_healthy(ranks)
    assert "Rank 0 is to host the store at 127.0.0.1:" in ranks[0].log
    assert "Also on " in ranks[0].log and "never started" not in ranks[0].log
    assert at_line(job, "init_process_group") in ranks[0].log


@pytest.mark.parametrize(
    ("torchruns_port", "note"),
    [
        ("29400", "The agent of torchrun's first node is to host the store at head:29400. "),
        (
            "29500",
            "No rank hosts the store at head:29400: torch leaves that to torchrun, which uses "
            "port 29500. ",
        ),
    ],
)
def test_under_torchrun_the_agent_hosts_only_its_own_port(monkeypatch, torchruns_port, note):
    load_native()
    from watchdog._discovery import job, join

    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("MASTER_ADDR", "head")
    monkeypatch.setenv("MASTER_PORT", "29400")
    monkeypatch.setattr(job, "port_at_start", lambda: torchruns_port)
    endpoint = join.Endpoint("head", 29400, rank=0, size=2)
    assert (endpoint.serves, endpoint.host_note) == (False, note)
