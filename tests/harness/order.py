"""Orders the events of a job's ranks through files, so that no test rests on a sleep.

A message shows a rank's five innermost frames, and these count. So each wait stays at most three
frames deep: wherever it is sampled, the job's own line shows.
"""

import os
import time

from .within import folder


def _pauses(limit=40):
    """Each step is one pause between two looks."""
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        yield time.sleep(0.02)
    raise TimeoutError(f"waited {limit} s in vain")


def wait_until(condition, limit=40):
    """Returns the condition's first true value."""
    pauses = _pauses(limit)
    while not (value := condition()):
        next(pauses)
    return value


def post(event):
    (folder() / f"{event}.event").touch()


def wait_for(*events):
    pauses = _pauses()
    for event in events:
        while not (folder() / f"{event}.event").exists():
            next(pauses)


def meet(event="end"):
    """A barrier for all ranks that the watchdog does not see."""
    post(f"{event}{os.environ['RANK']}")
    wait_for(*(f"{event}{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))))


def job_log():
    """What all ranks have printed so far."""
    return "".join(log.read_text(errors="replace") for log in sorted(folder().glob("*.log")))


def wait_for_log(words, times=1):
    pauses = _pauses()
    # A report may quote the very line that waits.
    while sum(words in it for it in job_log().splitlines() if "wait_for_log(" not in it) < times:
        next(pauses)


def hang():
    time.sleep(600)
