"""Runs the command as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "watchdog._cli"]
# From a real job, with shorter paths. Later releases must still open it: never regenerate it.
REPORT = Path(__file__).with_name("reports") / "schema-1.json"
TIME_LIMIT = 120


def environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT)} | variables


def run(*arguments, env=None, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment(**env or {}),
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
        **options,
    )


def with_background(report, text):
    """With the fields that reports of the first release lack, and `text` in each."""
    frame = {"file": "io.py", "line": 7, "function": "read", "user": True, "text": None}
    seen = {"fate": "killed_thread", "type": "KeyError", "text": text, "thread": text, "count": 2}
    first = report["parties"][0] | {
        "progress": {"steps": 4, "batches": 5, "backward_passes": 3},
        "exceptions": [seen | {"stack": [frame]}],
        "transfers": [{"seq": 9, "op": "send", "call": "send(float32[4], dst=1)", "site": text}],
    }
    clues = [{"kind": "exception", "text": text}]
    return report | {"clues": clues, "parties": [first, *report["parties"][1:]]}
