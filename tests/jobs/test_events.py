"""Warnings, verdicts and the ends of waits, in the log and at a webhook."""

import ctypes
import html
import json
import logging
import os
import signal
import socket
import time
from urllib.parse import urlsplit

import pytest
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, ones, ranks_heard, warm_up
from harness.order import meet, wait_for_log, wait_until
from harness.webhook import SECRET, Webhook


@pytest.fixture
def hook():
    with Webhook() as hook:
        yield hook


def print_events():
    class Handler(logging.Handler):
        def emit(self, record):
            if hasattr(record, "event"):
                line = [record.event, record.levelname, record.report["suspects"]]
                os.write(2, f"EVENT {json.dumps(line)} {record.getMessage()[:40]}\n".encode())

    logging.getLogger("collective_watchdog").addHandler(Handler())


def logged(ranks):
    lines = [line for rank in ranks for line in rank.log.splitlines() if line.startswith("EVENT")]
    return [json.JSONDecoder().raw_decode(line[6:])[0] for line in lines]


def meet_once_watched():
    """Only a rank that its neighbour watches by then is known to have been killed."""
    # A status takes a word from every rank, which has heard of its neighbour before.
    wait_until(lambda: ranks_heard() == dist.get_world_size())
    meet("watched")


def test_a_verdict_is_logged_and_posted_once_with_its_host_and_job(run, hook):
    def job(rank):
        print_events()
        warm_up()
        dist.barrier() if rank == 1 else check_sum()

    ranks = run(job, enable={"webhook": hook.url}, env={"SLURM_JOB_ID": "4711"})
    host = socket.gethostname()
    assert_verdict(ranks, "MismatchError", suspect_hosts=[host], job_id="4711", ends_job=True)
    assert logged(ranks) == [["verdict", "ERROR", [1]]]
    (post,) = hook.posts  # It has come before the ranks have ended.
    assert (post["event"], post["report"]) == ("verdict", ranks[0].report)
    assert ranks[0].report["message"] in html.unescape(post["text"])
    assert f"Suspect hosts: {host}\nJob: 4711" in post["text"]


def test_a_wait_is_posted_once_however_often_it_is_logged_and_then_its_end(run_gloo, hook):
    def job(rank, url=hook.url):
        print_events()
        warm_up()
        meet()
        watchdog.enable(warn_after=0.5, webhook=url if rank == 2 else None)
        if rank == 1:
            wait_for_log('EVENT ["warning"', 2)
        check_sum()
        wait_for_log('EVENT ["resolved"')  # Rank 2 must be there to post it, and another to log it.

    ranks = run_gloo(job)
    assert_healthy(ranks)
    assert hook.events(2) == ["warning", "resolved"]
    assert [post["report"]["suspects"] for post in hook.posts] == [[1], [1]]
    assert logged(ranks).count(["resolved", "WARNING", [1]]) == 1


def test_in_warn_mode_a_timeout_gets_a_file_and_an_event_and_no_last_report(run, hook, tmp_path):
    settings = {"action": "WARN", "warn_after": "0.5 s", "timeout": "2s", "webhook": hook.url}
    settings["report_dir"] = str(tmp_path / "warned")

    def job(rank, settings=settings):
        warm_up()
        meet()
        watchdog.enable(**settings)
        if rank == 1:
            wait_for_log("Full report: ")
            time.sleep(1.5)
        check_sum()
        watchdog.fence()
        return watchdog.last_report()

    ranks = run(job, enable={"action": "warn"})
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [None] * 3
    assert hook.events(3) == ["warning", "verdict", "resolved"]
    (report,) = [json.loads(each.read_text()) for each in (tmp_path / "warned").iterdir()]
    assert report == hook.posts[1]["report"]
    assert (report["cause"], report["suspects"], report["ends_job"]) == ("stalled", [1], False)


@pytest.mark.parametrize("fault", ["killed", "timeout"])
def test_in_warn_mode_gloos_own_error_comes_after_the_event(run_gloo, hook, fault):
    def job(rank, fault=fault):
        group = dist.new_group(timeout=dist.default_pg_timeout / 900)
        warm_up(group)
        meet_once_watched()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL) if fault == "killed" else time.sleep(5)
            return
        with pytest.raises(RuntimeError) as caught:
            dist.all_reduce(ones(), group=group)
        assert not isinstance(caught.value, watchdog.HangError)

    ranks = run_gloo(job, 2, enable={"action": "warn", "webhook": hook.url}, gone=[1])
    assert_healthy(ranks[:1])
    assert hook.events(1).count("verdict") == 1
    assert "the job goes on" not in ranks[0].log
    report = hook.posts[0]["report"]
    assert (report["cause"], report["suspects"]) == (
        "lost" if fault == "killed" else "stalled",
        [1],
    )
    assert ("was killed by SIGKILL" in report["message"]) == (fault == "killed")


@pytest.mark.parametrize("behaviour", ["silent", 500, 302, "dead"])
def test_an_endpoint_that_fails_harms_nothing_and_is_never_named(run_gloo, behaviour):
    def job(rank):
        warm_up()
        if rank == 1:
            wait_for_log("has not taken an event")
        check_sum()

    with Webhook(behaviour) as hook:
        url = f"http://127.0.0.1:1/{SECRET}" if behaviour == "dead" else hook.url
        ranks = run_gloo(job, 2, enable={"webhook": url, "warn_after": 0.5})
    assert_healthy(ranks)
    assert "s3cret" not in "".join(rank.log for rank in ranks)


def test_a_post_needs_no_gil(run_gloo, hook):
    def job(rank):
        warm_up()
        with watchdog.section("native code", timeout=1):
            ctypes.PyDLL(None).system(b"sleep 5")

    run_gloo(job, 2, enable={"webhook": hook.url})
    assert hook.events(1) == ["verdict"]


@pytest.mark.parametrize("redacts", [False, True])
def test_the_jobs_text_stays_text_or_is_left_out(run_gloo, hook, redacts):
    def job(rank, url=hook.url):
        warm_up()
        meet()
        if rank == 1:
            raise KeyError(f"<!channel> ``` \u202e {url} {urlsplit(url).path}")  # private
        check_sum()

    ranks = run_gloo(job, 2, enable={"webhook": hook.url, "webhook_redact": int(redacts)})
    assert hook.events(1) == ["verdict"]
    (post,) = hook.posts
    whole = json.dumps(post, ensure_ascii=False)
    assert (post["report"]["cause"], post["report"]["suspects"]) == ("crashed", [1])
    assert "test_events.py:" in post["text"]
    assert ("channel" in whole, "# private" in whole) == (not redacts, not redacts)
    assert post["text"].count("```") == 2
    assert "<" not in post["text"]
    assert "\u202e" not in whole
    assert "s3cret" not in whole + json.dumps(ranks[0].report)


def test_in_warn_mode_a_kill_that_a_neighbour_announced_is_logged_once(run_gloo, tmp_path):
    def job(rank):
        print_events()
        warm_up()
        meet_once_watched()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError):
            check_sum()

    settings = {"action": "warn", "report_dir": str(tmp_path / "warned")}
    ranks = run_gloo(job, enable=settings, env={"TORCHELASTIC_RUN_ID": "run"}, gone=[2])
    assert logged(ranks).count(["verdict", "WARNING", [2]]) == 1
    (report,) = [json.loads(each.read_text()) for each in (tmp_path / "warned").iterdir()]
    assert (report["cause"], report["suspects"]) == ("lost", [2])


def test_a_kill_is_posted_also_if_the_neighbour_that_saw_it_has_no_webhook(run_gloo, hook):
    def job(rank, url=hook.url):
        os.environ["TORCHELASTIC_RUN_ID"] = "run"
        watchdog.enable(webhook=url if rank == 0 else None)
        warm_up()
        meet_once_watched()
        os.kill(os.getpid(), signal.SIGKILL) if rank == 2 else check_sum()

    ranks = run_gloo(job, gone=[2])
    assert "torchrun is about to end" in ranks[1].log
    assert_verdict(ranks[:2], "PeerError", says=["rank 2 was killed by SIGKILL"])
    assert hook.events(1) == ["verdict"]
