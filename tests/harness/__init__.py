"""Runs a function as the ranks of a real job.

def test_something(run):
    def job(rank): ...

    ranks = run(job)
"""

from .checks import assert_healthy, assert_silent, assert_told, assert_verdict
from .launch import Backend, Launcher, Rank, free_port
from .within import (
    at_line,
    check_sum,
    folder,
    group_with_timeout,
    ones,
    own_gpu,
    own_sockets,
    ranks_heard,
    set_torchs_timeout,
    warm_up,
)

__all__ = [
    "Backend",
    "Launcher",
    "Rank",
    "assert_healthy",
    "assert_silent",
    "assert_told",
    "assert_verdict",
    "at_line",
    "check_sum",
    "folder",
    "free_port",
    "group_with_timeout",
    "ones",
    "own_gpu",
    "own_sockets",
    "ranks_heard",
    "set_torchs_timeout",
    "warm_up",
]
