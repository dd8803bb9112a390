"""Python's durations, in seconds, and its one back-off. csrc/core/base/timing.h has the core's."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator

# ---- Defaults of the settings

WARN_AFTER = 30.0
ON_HANG_TIMEOUT = 60.0

# ---- Polling

# A back-off starts with this pause, because most waits are over at once.
_FIRST_PAUSE = 0.001
# A cheap poll that holds up the job pauses at most this long between attempts.
BRIEF_PAUSE = 0.002

# ---- Messages

# A rank spends at most this much CPU time, with the GIL, on reading its variables for a message.
READ_VARIABLES = 0.05

# ---- Finding the other ranks

# The job waits at most this long for our thread to find the other ranks, and then runs beside it.
JOIN = 0.5
# A rank connects to its peers' watchdogs in the background. If it leaves before that is done, it
# waits at most this long for the connection, so that they can learn that it left.
LAST_JOIN = 2.0
# If a store is not thread-safe, the job's thread makes our calls to it, for at most this long.
LENDING = 2.0
# Other ranks wait up to this long for the store's server to become coordinator, as it leaves last.
HEAD_START = 2.0
# If a rank claims to be coordinator but publishes no address in this time, the others elect anew.
INVITATION = 8.0
# An attempt to connect to a store fails after DIAL, and the next follows within DIAL_PAUSE.
DIAL = 1.0
DIAL_PAUSE = 0.1
# An exit waits at most this long for a thread that still seeks the other ranks to stop connecting.
WIND_UP = 3 * DIAL
# The ranks of a communicator made outside torch give up on reaching rank 0's store after this long.
STORE_START = 300.0
# A request to a store that we have connected to ourselves fails after this time.
STORE_REQUEST = 10.0

# After a restart by torchrun, ranks wait at most this long to agree on a new store key prefix.
NEW_ROUND = 60.0

# ---- A distributed checkpoint inside on_hang

# Ranks stop waiting for each other this long before on_hang_timeout, so that they can log why.
RESCUE_MARGIN = 1.0
# A rank whose writes outlast on_hang_timeout waits this much longer for the other ranks' writes.
RESCUE_GRACE = 3.0
# A save in on_hang fails if a crashed rank that it needs has not joined it within this time.
CRASHED_RANK = 10.0

# ---- A skipped step

# Skipping a step fails if its aborted calls can still write to tensors after this long.
DRAINING = 30.0

# ---- The basic adapter

# Flight Recorder is polled this often. The core distrusts a poll that is older than 0.4 s.
POLL_EVERY = 0.15
# While no call is stuck, polls may be this far apart to save CPU time.
SLOWEST_POLL = 0.5
# A call counts as stuck once Flight Recorder's status has not changed for this long.
STILL_FOR = 2 * POLL_EVERY
# This replaces STILL_FOR on a GPU, because nccl2 records the end of a call up to a second late.
STILL_ON_DEVICE_FOR = 1.5
# Full reads of Flight Recorder that nobody asked for pause once this far over their CPU budget.
READ_BURST = 0.2
# An exit waits at most this long for the thread that polls Flight Recorder to finish a read.
POLLER_EXIT = 2.0

# ---- The program that reads a host's devices

# A rank gives up connecting to the device reader after this long, which allows for a slow start.
DEVICE_READER_START = 30.0
# NVML's queue of Xid events (GPU errors) is taken for empty if none arrives within this time.
XID_WAIT = 0.01
# NCCL's diagnostics are given up after this long. NCCL itself waits 5 s for a rank that is gone.
NCCL_DIAGNOSTICS = 30.0

# ---- The `status` and `doctor` commands

# One rank answers for its whole job, so `status` asks another only after this long with no answer.
ASK_NEXT_RANK = 0.5
# `doctor` reports a local check as failed after this long, since it may be on a dead file system.
DOCTOR_CHECK = 60.0
# `doctor` gives up building the extension after this long. An idle machine needs a minute or two.
DOCTOR_BUILD = 900.0
# `doctor` fails a pair of ranks that cannot connect and reduce in this time. NCCL also starts CUDA.
DOCTOR_PAIR = {"gloo": 20.0, "nccl": 60.0}
# Each round of pair tests gets this much beyond DOCTOR_PAIR, to fork and to kill what is stuck.
DOCTOR_SLACK = 5.0
# `doctor` reports the store as lost if a call to it takes this much longer than planned.
DOCTOR_STORE = 15.0
# `doctor` waits at most this long for a killed child, as one that is stuck in a driver cannot die.
DOCTOR_REAPING = 2.0
# `doctor` sleeps this long after a child's pipe closes, because its exit status comes a bit later.
DOCTOR_EXIT_STATUS = 0.1

# `explain` takes a file that is this much older than the newest one to be of an earlier run.
FILE_OF_EARLIER_RUN = 12 * 3600.0
# The clocks of a job's hosts may differ by this much, so closer times in dumps give no order.
CLOCKS_MAY_DIFFER = 2.0
# A launcher that starts within this time of another node's failure may belong to the same run.
LOG_CLOCKS_MAY_DIFFER = 60.0
# A call that a dump shows as unfinished for less than this is no sign of a hang. The time
# includes the writing of the dump, which takes seconds on a busy host.
CALL_MAY_BE_HEALTHY = WARN_AFTER
# A dump may show a finished call as unfinished for this long, since nccl2 notes its end late.
CALL_MAY_HAVE_ENDED = 1.5
# `explain` takes a report for an earlier run's if a dump has a call made this long after it.
REPORT_MAY_PRECEDE_CALLS = 60.0
# `explain --pid` reads stacks this far apart. An odd figure avoids keeping step with a job's loop.
BETWEEN_STACK_LOOKS = 0.53
# py-spy is killed if it has not read the stacks of one process within this time.
PY_SPY_LIMIT = 30


def store_pause(ranks: int) -> float:
    """Returns the longest pause between one rank's polls of a store that all ranks poll."""
    return max(0.05, ranks / 4000)


def back_off(longest_pause: float, limit: float = math.inf) -> Iterator[float]:
    """Yields the time slept so far before each attempt, with doubling pauses, until `limit`."""
    deadline, pause, slept = time.monotonic() + limit, _FIRST_PAUSE, 0.0
    yield slept
    while time.monotonic() < deadline:
        time.sleep(pause)
        slept += pause
        pause = min(2 * pause, longest_pause)
        yield slept


def wait_until(
    condition: Callable[[], object], longest_pause: float, limit: float = math.inf
) -> bool:
    return any(condition() for _ in back_off(longest_pause, limit))
