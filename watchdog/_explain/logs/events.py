"""What a line of a log can say, and of which process."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._torch.flight_recorder import Frame
from ..model import Crash
from ..secrets import masked


class Process(NamedTuple):
    """Holds whichever of a process's names the log gives. Many lines give none."""

    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None  # Slurm and MPI number their tasks, and a task may start many ranks.
    group_rank: int | None = None  # NCCL's messages count ranks within the call's group.
    pid: int = 0
    host: str = ""

    @property
    def is_anonymous(self) -> bool:
        return self.rank is None and self.local_rank is None and not self.pid

    @property
    def node(self) -> tuple[str, int | None]:
        """Tells apart the launchers that share one log."""
        return self.host, self.task

    def __str__(self) -> str:
        numbers = {"rank": self.rank, "local rank": self.local_rank, "task": self.task}
        names = [f"{name} {number}" for name, number in numbers.items() if number is not None][:1]
        if self.pid:
            names = [f"{names[0]} (pid {self.pid})" if names else f"process {self.pid}"]
        return (names[0] if names else "a process") + (f" on {self.host}" if self.host else "")


class Kind(enum.Enum):
    STARTED = enum.auto()  # A launcher began a run.
    SUCCEEDED = enum.auto()  # A launcher saw its processes end well.
    ENDED = enum.auto()  # A process ended badly.
    STOPPED = enum.auto()  # A launcher told a process to end.
    OUTSIDE = enum.auto()  # A scheduler or a person ended the job.
    ERROR = enum.auto()  # A process had an error of its own.
    ECHO = enum.auto()  # A process's wait failed, which only results from another's failure.
    OVERFLOW = enum.auto()  # Gloo ended a process that got a larger message than it expected.
    GROUP = enum.auto()  # Torch named the group of a call that timed out.
    COUNTS = enum.auto()  # Torch counted a rank's calls on the default group.
    NOTICED = enum.auto()  # Torch's monitor thread, which any rank has, saw that the job is stuck.
    CALL_STACK = enum.auto()  # Torch listed the frames of a call that timed out.
    STACK = enum.auto()  # py-spy or faulthandler listed the frames of a main thread.
    STALL = enum.auto()  # Horovod listed the ranks that it waits for.
    WARNING = enum.auto()  # NCCL warned.
    TROUBLE = enum.auto()  # A line sounds like a failure, and nothing more is known of it.


@dataclass(slots=True)
class Event:
    kind: Kind
    process: Process
    line: int
    text: str
    error: Crash | None = None
    is_fatal: bool = False  # If false, the job may have caught this error and gone on.
    is_relayed: bool = False  # A launcher printed this in its summary, after the fact.
    led_to: str = ""  # This is the last exception that this one caused.
    code: int | None = None  # The exit code is negative for a signal.
    fields: dict[str, str] = field(default_factory=dict)
    frames: list[Frame] = field(default_factory=list)  # The innermost frame comes first.
    # A claim is a key and a value. Two events whose claims differ only in value are of two runs.
    claim: tuple[Hashable, Hashable] | None = None
    clock: int | None = None
    # The log had this many lines that show training progress (a step, a loss) before the event.
    progress: int = 0
    warning: Event | None = None  # NCCL's last warning before the event is kept with it.
    path: str = ""

    def quoted(self) -> str:
        return f"{self.path}:{self.line}: {masked(self.text)[:300]}"

    def follows(self, other: Event) -> bool:
        """Returns whether this event comes later in the same file. Other files have no order."""
        return self.path == other.path and self.line > other.line
