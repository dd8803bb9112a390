"""Reads this process's use of memory, threads, descriptors and CPU from /proc."""

import contextlib
import os
import threading
import time
from pathlib import Path


def memory_mb(kind: str = "VmRSS") -> float:
    """`kind` is a line of /proc/self/status. RssAnon leaves out code, which ranks share."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[kind].split()[0]) * 1024 / 1e6


def thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def descriptor_count() -> int:
    return len(os.listdir("/proc/self/fd"))


class BackgroundClock:
    """Counts the CPU time of the watchdog's threads from now on, and of any thread that ends."""

    def __init__(self) -> None:
        self._others, self._start = self._read()

    def seconds(self) -> float:
        others, now = self._read()
        of_others = sum(ns - self._others.get(thread, 0) for thread, ns in others.items())
        return (now - self._start - of_others) / 1e9

    @staticmethod
    def _read() -> tuple[dict[str, int], int]:
        """Returns the nanoseconds of the job's other threads, and of all threads but this one."""
        used, is_running = {}, False
        # Python before 3.14 does not pass a thread's name on to the kernel.
        named = {
            str(it.native_id) for it in threading.enumerate() if it.name.startswith("watchdog")
        }
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if task.name in named or (task / "comm").read_text().startswith("watchdog"):
                    is_running = True
                elif int(task.name) != threading.get_native_id():
                    used[task.name] = int((task / "schedstat").read_text().split()[0])
        if not is_running:
            raise RuntimeError("found no thread of the watchdog, so it is not running")
        return used, time.process_time_ns() - time.thread_time_ns()


def seconds_beside_training() -> float:
    """Returns the CPU time so far of all threads but the caller's and Gloo's, ended ones too."""
    of_gloo = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if "gloo" in (task / "comm").read_text():
                of_gloo += int((task / "schedstat").read_text().split()[0])
    return time.process_time() - time.thread_time() - of_gloo / 1e9
