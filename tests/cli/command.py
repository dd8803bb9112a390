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
