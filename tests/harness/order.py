"""Orders the events of a job's ranks through files, so that no test rests on a sleep."""

import os
import time

from .within import folder


def wait_until(condition, limit=40):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + limit
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {limit} s in vain")
        time.sleep(0.02)
    return value


def post(event):
    (folder() / f"{event}.event").touch()


def wait_for(*events):
    wait_until(lambda: all((folder() / f"{event}.event").exists() for event in events))


def meet(event="end"):
    """A barrier for all ranks that the watchdog does not see."""
    post(f"{event}{os.environ['RANK']}")
    wait_for(*(f"{event}{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))))


def job_log():
    """What all ranks have printed so far."""
    return "".join(log.read_text(errors="replace") for log in sorted(folder().glob("*.log")))


def wait_for_log(words, times=1):
    def count():  # A report may quote the very line that waits.
        return sum(words in line for line in job_log().splitlines() if "wait_for_log(" not in line)

    wait_until(lambda: count() >= times)


def hang():
    time.sleep(600)
