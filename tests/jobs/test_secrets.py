"""Credentials stay in their process, and reports in a private folder. All secrets are made up."""

import contextlib
import json
import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import watchdog
from harness import assert_healthy, assert_verdict, check_sum, warm_up
from harness.order import hang, meet, wait_for_log
from harness.webhook import Webhook
from watchdog._build import load_native


def all_output(ranks, folder):
    files = [path.read_text() for path in (folder / "reports").glob("*")]
    return "".join([*files, *(rank.log + rank.message for rank in ranks)])


def test_a_warning_quotes_no_credential(run_gloo):
    def job(rank):
        warm_up()
        watchdog.enable(warn_after=0.5, webhook=address)  # A slow start must draw no warning.
        os.environ["LATE_API_KEY"] = "late_" + "MADE_UP"
        if rank == 1:
            try:
                raise OSError(f"{os.environ['DB_PASSWORD']} or {os.environ['LATE_API_KEY']} failed")
            except OSError:
                print("in the handler")
                wait_for_log("rank 1 is still", len(["https://hub/data?token=url_MADE_UP"]))
        else:
            wait_for_log("in the handler")
        check_sum()

    with Webhook() as hook:
        address = hook.url
        ranks = run_gloo(job, 2, enable={"webhook": address}, env={"DB_PASSWORD": "env_MADE_UP"})
        assert hook.events(1)[0] == "warning"
    assert_healthy(ranks)
    output = all_output(ranks, run_gloo.folder) + json.dumps(hook.posts)
    assert "*** or *** failed" in output
    assert "?token=***" in output
    assert "MADE_UP" not in output


API_TOKEN = "global_MADE_UP_1"


def test_an_exception_quotes_no_secret_variable_of_its_frames(run_gloo):
    def job(rank):
        def log_in(user, password, token):
            raise OSError(f"{user} with {password} or {API_TOKEN} stopped at {token}")

        warm_up()
        meet()
        arguments = "somebody", "local_MADE_UP", "elephant"
        log_in(*arguments) if rank else check_sum()

    waiter = run_gloo(job, 2)[:1]
    assert_verdict(waiter, "PeerError", says=["somebody with *** or *** stopped at elephant"])
    assert "MADE_UP" not in all_output(waiter, run_gloo.folder)


def test_each_future_that_fails_in_one_function_has_its_secret_masked(run_gloo):
    def job(rank):
        def log_in(password):
            raise OSError(f"refused {password} today")

        warm_up()
        watchdog.enable(timeout=1.5)
        if rank == 1:
            for number in range(2):
                wait([ThreadPoolExecutor().submit(log_in, f"MADE_{'UP'}_{number}")])
            print("both have failed")
            hang()
        wait_for_log("both have failed")
        check_sum()

    ranks = run_gloo(job, 2)
    assert_verdict(ranks, "StallError", says=["refused *** today"])
    assert "MADE_UP" not in all_output(ranks, run_gloo.folder)


def test_a_lack_of_memory_in_the_search_for_secrets_does_not_end_the_job(run_gloo):
    pytest.importorskip("_testcapi")

    def job(rank):
        import _testcapi as allocator

        native = load_native()
        # Each code object is new to the watchdog, which must therefore judge its names.
        codes = [compile("raise OSError(password)", "train.py", "exec") for _ in range(40)]
        for failing, code in enumerate(codes):
            try:
                exec(code, {"password": "MADE_UP"})
            except OSError as error:
                with contextlib.suppress(MemoryError):
                    try:
                        allocator.set_nomemory(failing, failing + 1)
                        native.on_exception_handled(code, 0, error)
                    finally:
                        allocator.remove_mem_hooks()
        check_sum()

    assert_healthy(run_gloo(job, 1))


def test_a_crash_and_a_failed_rescue_quote_no_credential(run_gloo):
    def job(rank):
        def upload():
            raise OSError("https://me:rescue_MADE_UP@hub is down")

        watchdog.enable(on_hang=upload)
        warm_up()
        meet()
        if rank == 1:
            raise OSError("." * 100 + " https://me:crash_MADE_UP_and_cut_in_half@hub is down")
        check_sum()

    waiter = run_gloo(job, 2)[:1]
    assert_verdict(waiter, "PeerError", cause="crashed", says=["https://***@hub"])
    assert "the on_hang callback failed\nTraceback" in waiter[0].log
    assert "MADE" not in all_output(waiter, run_gloo.folder)


@pytest.mark.parametrize("state", ["absent", "open", "a link", "a link after enable"])
def test_the_default_report_folder_is_used_only_if_it_is_private(run_gloo, tmp_path, state):
    def job(rank):
        tempfile.tempdir = str(tmp_path)
        watchdog.enable()
        warm_up()
        if rank == 1 and state == "a link after enable":
            usual.symlink_to(other)
        meet()
        if rank == 0:
            check_sum()

    usual, other = tmp_path / f"collective-watchdog-{os.geteuid()}", tmp_path / "other"
    other.mkdir(mode=0o700)
    if state == "open":
        usual.mkdir()
        usual.chmod(0o777)
    elif state == "a link":
        usual.symlink_to(other)
    waiter = run_gloo(job, 2, env={"COLLECTIVE_WATCHDOG_REPORT_DIR": ""})[0]
    path = Path(assert_verdict([waiter], "PeerError")["path"])
    assert bool(list(usual.iterdir())) == (state == "absent")
    if state == "a link after enable":
        assert f"could not write {path}" in waiter.log
    else:
        assert path.exists()
        assert stat.S_IMODE(path.parent.lstat().st_mode) == 0o700
