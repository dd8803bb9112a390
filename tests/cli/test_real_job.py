"""The command against what the extension really writes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from command import ROOT, TIME_LIMIT, environment, run


def field_names(value):
    if isinstance(value, dict):
        return set(value) | field_names(list(value.values()))
    return set().union(*map(field_names, value)) if isinstance(value, list) else set()


@contextlib.contextmanager
def watched_job(folder):
    argv = [sys.executable, Path(__file__).with_name("watched_job.py"), folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = environment(GLOO_SOCKET_IFNAME="lo")
    with subprocess.Popen(argv, env=env, start_new_session=True, **pipes) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def test_status_finds_the_late_rank_and_show_opens_the_report_of_the_same_job(tmp_path):
    with watched_job(tmp_path) as job:
        late = int(job.stdout.readline())
        deadline = time.monotonic() + TIME_LIMIT
        while True:
            status = json.loads(run("status", "--json", late).stdout or "{}")
            counts = [rank["collectives"] for rank in status.get("ranks", [])]
            # One rank in the barrier is enough for a warning, while the other is on its way.
            if counts == [6, 6, 5] and status["warning"]:
                break
            assert time.monotonic() < deadline, status
            time.sleep(0.2)
        assert status["ranks"][2]["pid"] == late
        shown = run("status", *(rank["pid"] for rank in status["ranks"])).stdout
        assert shown.count("Job of 3 ranks") == 1
        assert re.search(r"ranks 0-1 +waiting in barrier", shown)
        assert re.search(r"rank 2 .*\n.* in be_late +os.read", shown)
        path = job.communicate(timeout=TIME_LIMIT)[0].strip()
        assert job.returncode == 0

    assert run("show", path).stdout.startswith("rank 0 called all_reduce where ranks 1-2 called")
    assert run("show", path, "--html", tmp_path / "page.html").returncode == 0
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/report-format.md").read_text()))
    assert field_names([status, json.loads(Path(path).read_text())]) <= documented
