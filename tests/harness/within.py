"""Helpers for the code of a job. They work on every backend."""

import contextlib
import inspect
import os
from datetime import timedelta
from pathlib import Path


def folder():
    """Returns the job's own folder, which is also its working directory."""
    return Path(os.environ["JOB_FOLDER"])


def ones(*size, dtype=None):
    """Fills the tensor on the CPU and then moves it, because the stand-in runs no kernels."""
    import torch

    return torch.ones(*size or (4,), dtype=dtype).to(os.environ["JOB_DEVICE"])


def check_sum(group=None):
    import torch.distributed as dist

    total = ones()
    dist.all_reduce(total, group=group)
    total[0].item()  # The watchdog can observe this wait for the GPU.
    assert total.tolist() == [dist.get_world_size(group)] * 4


def warm_up(group=None):
    """Makes three collectives, so that a new group's next one is number 4."""
    for _ in range(3):
        check_sum(group)


def own_gpu():
    import torch

    return torch.device("cuda", torch.cuda.current_device())


def own_sockets():
    """Lists the name and the number of each descriptor that is a socket."""
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):  # The descriptor has just been closed.
            if (name := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
                found.append((name, fd))
    return found


def ranks_heard():
    import watchdog

    return sum(each["state"] != "unknown" for each in watchdog.status()["ranks"])


def set_torchs_timeout(seconds, after=None):
    """Shortens the default group's timeout, after a collective on the group `after`.

    The collective comes first because start-up may take longer than the new timeout.
    """
    import torch.distributed as dist

    check_sum(after)
    change = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    change(timedelta(seconds=seconds))


def group_with_timeout(seconds):
    """Makes the group under the usual timeout, which a crowded machine may need."""
    import torch.distributed as dist

    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)
    check_sum()
    return group


def at_line(job, text):
    """Returns the "file.py:line" of the one line of `job` that holds `text`."""
    lines, first = inspect.getsourcelines(job)
    (number,) = [first + offset for offset, line in enumerate(lines) if text in line]
    return f"{Path(inspect.getfile(job)).name}:{number}"
