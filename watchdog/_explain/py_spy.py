"""Reads the Python stacks of another process, through py-spy. The process is never stopped."""

from __future__ import annotations

import json
import linecache
import os
import shutil
import subprocess
import sys
from typing import Any, NamedTuple

from .._base.durations import PY_SPY_LIMIT
from .._outputs.terminal import CommandError
from .._torch.flight_recorder import Frame, Stack

INSTALL = "--pid needs py-spy and psutil: pip install 'collective-watchdog[attach]'."
_ATTEMPTS = 4  # A read may fail if a thread's stack changes during it, so it is retried.


class SpiedThread(NamedTuple):
    name: str
    stack: Stack
    variables: tuple[dict[str, str], ...]  # Each frame's variables may be secret, so are not shown.


def permission_error(pid: int) -> CommandError:
    return CommandError(
        f"no permission to read process {pid}. Run this as root, or as the job's user after "
        "`sysctl kernel.yama.ptrace_scope=0`. In a container it needs the capability SYS_PTRACE "
        "(docker run --cap-add SYS_PTRACE)."
    )


def read_threads(pid: int) -> list[SpiedThread]:
    """Returns the main thread first. Raises ProcessLookupError, in py-spy's words, on failure."""
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if (program := shutil.which("py-spy", path=folders)) is None:
        raise CommandError(INSTALL)
    command = [program, "dump", "--nonblocking", "--json", "--locals", "--pid", str(pid)]
    problem = f"no answer in {PY_SPY_LIMIT} s"
    for _ in range(_ATTEMPTS):
        try:
            result = subprocess.run(
                command, capture_output=True, errors="replace", timeout=PY_SPY_LIMIT
            )
        except subprocess.TimeoutExpired:
            break
        if result.returncode == 0:
            return _threads_in(json.loads(result.stdout), pid)
        problem = result.stderr.strip().partition("\n")[0]
        if "ermission" in result.stderr or "not permitted" in result.stderr:
            raise permission_error(pid)
    raise ProcessLookupError(problem)


def _threads_in(dumped: list[dict[str, Any]], pid: int) -> list[SpiedThread]:
    threads = [
        SpiedThread(
            each["thread_name"] or "",
            tuple(_frame_of(frame, pid) for frame in each["frames"]),
            tuple(
                {it["name"]: it["repr"] for it in frame["locals"] or ()} for frame in each["frames"]
            ),
        )
        for each in reversed(dumped)  # py-spy lists the oldest thread last.
    ]
    return sorted(threads, key=lambda each: each.name != "MainThread")


def _frame_of(frame: dict[str, Any], pid: int) -> Frame:
    file = frame["filename"]
    seen_from_here = (
        f"/proc/{pid}/root{file}" if file.startswith("/") else f"/proc/{pid}/cwd/{file}"
    )
    is_source = file.endswith(".py") and os.path.isfile(seen_from_here)
    text = linecache.getline(seen_from_here, frame["line"]) if is_source else ""
    return Frame(file, frame["name"], frame["line"], text.strip())
