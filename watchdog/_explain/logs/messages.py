"""The messages of launchers, schedulers and backends. Each may stand anywhere in a line.

A pattern's named groups say which process the message is about, and how that ended. If a
pattern matches part of the prefix too, an empty group named `start` marks the message's start.
"""

from __future__ import annotations

import enum
import re
import signal
from typing import NamedTuple

from .events import Kind


class Part(enum.Enum):
    """Names the kinds of log line that only add detail to an event on another line."""

    SIZE = enum.auto()  # The job has at least this many ranks.
    FIELDS = enum.auto()  # The line names the process of a message on a later line.
    RELAY = enum.auto()  # The traceback that follows is that of another process.
    FRAME = enum.auto()  # The line continues a listed stack.
    MISSING = enum.auto()  # The line continues Horovod's list of ranks.
    FOLDED = enum.auto()  # Ray has left out the like lines of other processes.


class Message(NamedTuple):
    kind: Kind | Part
    word: str  # The pattern is tried only on lines with this word, which saves much time.
    pattern: re.Pattern[str]
    # The message is looked for only in a block of the log with this text, and in the next block.
    after: str


def _message(kind: Kind | Part, word: str, pattern: str = "", after: str = "") -> Message:
    """Makes a Message. In `pattern`, {name} stands for a number that is kept under that name."""
    pattern = re.sub(r"\{([a-z_]+)\}", r"(?P<\1>-?\\d{1,9})(?!\\d)", pattern or re.escape(word))
    return Message(kind, word, re.compile(pattern), after or word)


_SIGNALS = {(signal.strsignal(it) or "").lower(): it for it in range(1, 32)}
_SIGNALS |= {it.name.lower(): it for it in signal.Signals} | {"out of memory": signal.SIGKILL}
_ENDING = r"(?:(?:exit )?code {code}|signal (?P<signal>\w+))"
_SUMMARY, _PY_SPY, _HOROVOD = "(local_rank: ", '): "MainThread"', "remainder of ranks"

# The first message that matches a line is the only one that is read from it.
MESSAGES = (
    _message(Kind.STARTED, "Setting OMP_NUM_THREADS environment variable"),
    _message(Kind.STARTED, "WORLD INFO DICT"),
    _message(Kind.STARTED, "Started a local Ray instance"),
    _message(Kind.STARTED, "GLOBAL_RANK: 0, ", r"GLOBAL_RANK: 0, MEMBER: 1/{size}"),
    _message(Part.SIZE, "dist_world_size=", r"dist_world_size={size}"),
    _message(Part.SIZE, " nranks ", r" nranks {size} "),
    _message(Part.SIZE, "[Gloo] Rank", r"\] Rank \d+ is connected to {peers} peer ranks\. Exp"),
    _message(Kind.SUCCEEDED, " exits successfully", r"Process {pid} exits successfully"),
    _message(Kind.SUCCEEDED, "Done waiting for other agents"),
    # These say that a process ended: torchrun, DeepSpeed, Lightning, mp.spawn, and subprocess.
    _message(
        Kind.ENDED,
        "failed (exitcode",
        r"failed \(exitcode: {code}\) local_rank: {local_rank} \(pid: {pid}\)",
    ),
    _message(Part.FIELDS, "Root Cause", r"(?P<root>Root Cause)", _SUMMARY),
    _message(Part.FIELDS, "host", r"\bhost +: (?P<host>\S+)$", _SUMMARY),
    _message(Part.FIELDS, _SUMMARY, r"rank *: {rank} \(local_rank: {local_rank}\)"),
    _message(Kind.ENDED, "exitcode", r"exitcode *: {code} \(pid: {pid}\)", _SUMMARY),
    _message(Part.RELAY, "traceback", r"traceback *: Traceback", _SUMMARY),
    # DeepSpeed's line has the last rank's arguments, whichever rank failed, so they are not read.
    _message(Kind.ENDED, "exits with return code", r"exits with return code = {code}"),
    _message(
        Kind.ENDED,
        "Child process with PID",
        rf"(?:\[rank: {{local_rank}}\] )?Child process with PID {{pid}} terminated with {_ENDING}",
    ),
    _message(
        Part.RELAY, " terminated with ", r"Process {local_rank} terminated with the following"
    ),
    _message(Kind.ENDED, " terminated with ", r"process {local_rank} terminated with " + _ENDING),
    _message(
        Kind.ENDED,
        "CalledProcessError",
        r"returned non-zero exit status {code}|died with <Signals\.(?P<signal>\w+)",
    ),
    # These say that a process ended under Slurm, MPI, Ray, vLLM or the shell.
    _message(
        Kind.ENDED,
        "srun: error: ",
        r"srun: error: (?P<host>\S+): tasks? (?P<tasks>\d[\d,-]*): "
        r"(?:Exited with exit code {code}|(?P<signal>[A-Z][\w/ ]*\w))",
    ),
    _message(Kind.ENDED, "kill event", r"Detected \d+ (?P<signal>oom)[-_]kill event"),
    _message(
        Kind.ENDED,
        " exited on signal ",
        r"rank {task} with PID {pid} on node (?P<host>\S+) exited on signal (?P<signal>\d+)",
    ),
    _message(Kind.ENDED, " died from signal ", r"rank {task} died from " + _ENDING),
    _message(Part.FIELDS, "Process name: ", r"Process name: (?:\[\S*,)?{task}\]?$"),
    _message(Kind.ENDED, "Exit code:", r"Exit code: +{code}", "Process name: "),
    _message(Part.RELAY, " (pid=", r"ray::\S+ \(pid={pid}, ip=(?P<host>[\w.]+)", "RayTaskError"),
    _message(Kind.ENDED, "Worker exit type", r"(?:Worker PID: {pid} )?Worker exit type"),
    _message(Kind.ENDED, "died unexpectedly", r"(?:Worker proc \w+-{local_rank} |\w+ )died unexp"),
    _message(Kind.ENDED, "(core dumped)", r"(?:{pid} )?(?P<signal>[A-Z][a-z ]*[a-z]) +\(core dum"),
    _message(Kind.ENDED, "Killed", r"(?:^|line \d+: +{pid} )(?P<signal>Killed)(?:$| {2})"),
    _message(Kind.STOPPED, "closing signal", r"Sending process {pid} closing signal"),
    _message(Kind.STOPPED, "Killing subprocess", r"Killing subprocess {pid}"),
    _message(Kind.STOPPED, "Parent process exited"),
    _message(Kind.STOPPED, "Received sigquit from a child"),
    _message(
        Kind.OUTSIDE,
        " CANCELLED AT ",
        r"(?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+ (?:\*|DUE (?:TO|to) (?!TASK)(?P<why>[\w ]*\w))",
    ),
    _message(Kind.OUTSIDE, "job killed: walltime", r"PBS: job killed: (?P<why>walltime)"),
    _message(Kind.OUTSIDE, " death signal", r"Received (?:Signals\.)?(?P<signal>\w+) death signal"),
    _message(Kind.OUTSIDE, "Main process received", r"Main process received (?P<signal>\w+)"),
    _message(Kind.OUTSIDE, "SIGTERM received", r"(?P<signal>SIGTERM) received"),
    # The backends print these without a traceback.
    _message(
        Kind.ECHO,
        "WorkNCCL(",
        r"(?:Watchdog caught collective operation timeout: )?"
        r"WorkNCCL\((?P<work>.{0,400}?)\) (?:ran for|timed out)",
    ),
    _message(Kind.ECHO, "Operation timed", r"\[name=(?P<name>\w+)\] Operation timed out after"),
    _message(Kind.OVERFLOW, "op.preamble.length"),
    _message(Kind.ERROR, "terminated with exception", r"(?<=terminated with exception: )."),
    _message(Kind.ERROR, "what():", r"(?<=what\(\): ) ?\S"),
    _message(Kind.ERROR, "Fatal Python error: ", r"Fatal Python error: (?!Aborted)"),
    _message(
        Kind.COUNTS,
        "ast enqueued",
        r"\(default_pg\).*ast enqueued (?:NCCL )?work: {enqueued}, last completed \D*?{completed}",
    ),
    _message(Kind.NOTICED, "watchdog got stuck"),
    _message(Kind.NOTICED, "dump signal"),
    _message(Kind.GROUP, "PG GUID", r"PG GUID (?P<name>\w+)(?:\((?P<about>\S*)\))? Rank"),
    _message(Kind.WARNING, "NCCL WARN"),
    _message(Kind.CALL_STACK, "Stack trace of the failed collective:"),
    _message(
        Part.FRAME,
        " from ",
        r"#{depth} (?P<function>\S+) from (?P<file>\S+):{line}$",
        "Stack trace of the failed collective:",
    ),
    # Horovod, faulthandler and py-spy print these while the job is stuck.
    _message(
        Part.MISSING, "[missing ranks", r"(?P<name>[^\s:]+) \[missing ranks: (?P<ranks>[\d, ]+)"
    ),
    _message(Kind.STALL, _HOROVOD, r"waiting for remainder of ranks"),
    _message(Part.MISSING, ": [", r"{ranks}!?: \[(?P<name>[^\]]+)\](?:\S+>:)?$", _HOROVOD),
    _message(Kind.STACK, "(most recent call first)", r"(?:Stack|hread 0x\w+)[^(]*\(most recent"),
    _message(
        Part.FRAME,
        'File "',
        r'File "(?P<file>[^"]+)", line {line} in (?P<function>\S+)',
        "(most recent call first)",
    ),
    _message(Part.FIELDS, "Process ", r"Process {pid}: (?:.*local.rank.{local_rank})?", _PY_SPY),
    _message(
        Kind.STACK, "Thread ", r'Thread \w+ \((?P<state>[\w+]+)\)(?P<main>: "MainThread")?', _PY_SPY
    ),
    _message(Part.FRAME, " (", r"(?P<function>\S+) \((?P<file>\S+(?:\.py|>)):{line}\)$", _PY_SPY),
    _message(Part.FOLDED, "x across cluster]"),
    # A backend's error counts even if its wording is unknown, or if a paste has cut it short.
    _message(
        Kind.TROUBLE,
        " ProcessGroup",
        r"\[[EF][\d :.]* (?P<backend>ProcessGroup)\w+\.cpp:\d+\] (?:\[[^\]]*\]:? )?(?P<start>)",
    ),
    *(
        _message(Kind.TROUBLE, word, rf"(?:(?<=\s)|^)\S*{word}{rest}")
        for word, rest in (
            ("ERROR", r"\b(?![=_])"),
            ("rror: ", ""),
            ("imed out", ""),
            ("Abort", r"(?:ed|ing)"),
            (" code", r"(?:(?<=exit code)|(?<=with code)|(?<=return code))\W{1,3}[1-9]"),
        )
    ),
)


def exit_code(fields: dict[str, str]) -> int | None:
    """Returns a signal as a negative number, also where a shell has added 128 to it."""
    if "code" in fields:
        code = int(fields["code"])
        return 128 - code if 128 < code < 160 else code - 256 if 224 < code < 255 else code
    name = fields.get("signal", "").lower().replace("oom", "out of memory")
    number = int(name) if name.isdecimal() and len(name) < 3 else _SIGNALS.get(name)
    return -number if number else None


def signal_name(code: int) -> str:
    return next((it.name for it in signal.Signals if it == -code), f"signal {-code}")
