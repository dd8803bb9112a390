"""What the sources say of each rank, before any of it is compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .._outputs.terminal import CommandError
from .._reports.schema import UNKNOWN_CAUSE, Process, Report
from .._torch.flight_recorder import Group, Stack

MOST_RANKS = 1 << 18


class Crash(NamedTuple):
    type: str
    text: str
    stack: Stack


class Thread(NamedTuple):
    """Describes a thread of a rank, or a worker process of its DataLoader."""

    name: str
    activity: str
    stack: Stack
    pid: int = 0


class LooseWait(NamedTuple):
    """Describes a wait that is known only from a stack, so has no number and often no group."""

    op: str  # This is an op's family, "init_process_group" or "new_group", or "" if unknown.
    stack: Stack
    seems_default: bool  # If true, it is compared with other ranks' calls on the default group.
    peer: int | None = None  # The peer of a send or a receive is given as a global rank.


class Verdict(NamedTuple):
    """Holds a conclusion that the core's rules cannot reach, because they know only ranks."""

    headline: str
    cause: str = UNKNOWN_CAUSE
    ranks: Sequence[int] = ()
    # Each suspect whose rank is unknown is given by its host and pid.
    processes: Sequence[tuple[str, int]] = ()


@dataclass
class RankEvidence:
    groups: list[Group] = field(default_factory=list)
    has_dump: bool = False  # If false, its groups come from a log or RAS, and have fewer details.
    # If true, something explains why the rank shows no wait, such as a damaged dump, so it is not
    # blamed for that.
    is_excused: bool = False
    wait: LooseWait | None = None
    timed_out_after_ms: int = 0
    saw_peer_leave: bool = False
    crash: Crash | None = None
    ending: Literal["dead", "frozen", "overflowed"] | None = None
    signal: int = 0  # This signal killed the rank, if it is dead and the log says how.
    threads: list[Thread] = field(default_factory=list)  # The main thread comes first.
    workers: list[Thread] = field(default_factory=list)
    host: str = ""
    pid: int = 0

    @property
    def says_something(self) -> bool:
        return bool(self.groups or self.wait or self.crash or self.ending or self.threads)


@dataclass
class Evidence:
    ranks: defaultdict[int, RankEvidence] = field(default_factory=lambda: defaultdict(RankEvidence))
    world_size: int = 0  # The size stays 0 unless a source states it.
    # The oldest unfinished call had run for this many seconds when it was dumped.
    oldest_call_age: float = float("inf")
    has_only_new_calls: bool = False  # If true, the unfinished calls are too young to prove a hang.
    was_stopped: bool = False  # The launcher has ended some ranks.
    # If true, the input may lack some ranks, so a rank without a record is not blamed.
    may_hide_ranks: bool = False
    shows_health: bool = (
        False  # A source says that the job's calls completed, or that it ended well.
    )
    has_trouble: bool = False  # A source holds a failure, or something that sounds like one.
    failure: str = ""  # This clause says what the first failure in the logs was.
    doubt: str = ""  # The logs end with an error of this type, which may have been caught.
    verdict: Verdict | None = None
    own_verdict: str = ""  # This is the first line of our own error, if a log has it.
    processes: list[Process] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    reports: list[tuple[str, Report]] = field(default_factory=list)  # Each comes with its path.
    other_runs: list[str] = field(default_factory=list)  # These files are of earlier runs.
    # These four lists hold phrases for the end of the message: what was read, what was found, what
    # is not known, and which files were left out.
    read: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def has_dumps(self) -> bool:
        return any(own.has_dump for own in self.ranks.values())

    def rank(self, rank: int) -> RankEvidence:
        self.check_size(rank + 1)
        return self.ranks[rank]

    def state_world_size(self, size: int) -> None:
        self.check_size(size)
        self.world_size = max(self.world_size, size)

    @staticmethod
    def check_size(size: int) -> None:
        if size > MOST_RANKS:
            raise CommandError(f"this job has {size:,} ranks, and the limit is {MOST_RANKS:,}.")
