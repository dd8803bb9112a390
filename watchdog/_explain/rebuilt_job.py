"""A job in the form that the core's rules take. csrc/python/offline.cpp reads these classes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .._torch.flight_recorder import Signature, Stack
from .model import Crash, Thread


class RebuiltGroup(NamedTuple):
    label: str  # The label is empty if it is not known which group this is.
    members: Sequence[int]
    is_on_device: bool


class RebuiltCall(NamedTuple):
    slot: int  # The ranks' calls with the same group and slot must match each other.
    seq: int  # The message prints this as "collective #N". It is 0 if unknown.
    signature: Signature  # The signature's peer is a global rank.
    site: int  # The site counts from 1 in the rank's `sites`, and is 0 without a stack.
    done: bool


@dataclass(slots=True)
class RebuiltLane:
    group: int  # The number is an index into the job's `groups`.
    issued: int
    calls: list[RebuiltCall] = field(default_factory=list)
    # The last send and the last receive are kept for each peer.
    last_transfers: list[RebuiltCall] = field(default_factory=list)
    # Each tuple has a site, the count of its calls, and the numbers of their first and last.
    site_counts: list[tuple[int, int, int, int]] = field(default_factory=list)


@dataclass(slots=True)
class RebuiltWait:
    kind: str  # The kind is "collective", "transfer", "init_process_group" or "new_group".
    group: int
    call: RebuiltCall
    holds: bool = True  # If true, the wait blocks its rank from making further calls.
    started: bool = True
    # This is the position, from 1, in the rank's `waits` of the wait that this is queued behind.
    behind: int = 0
    older_by_ms: int = 0  # The wait began this long before the job's newest unfinished call.
    timed_out_after_ms: int = 0


@dataclass(slots=True)
class RebuiltRank:
    presence: Literal["unknown", "live", "frozen", "dead"] = "unknown"
    host: str = ""
    pid: int = 0
    signal: int = 0
    lanes: list[RebuiltLane] = field(default_factory=list)
    waits: list[RebuiltWait] = field(default_factory=list)
    sites: dict[Stack, int] = field(default_factory=dict)
    crash: Crash | None = None
    threads: Sequence[Thread] = ()
    workers: Sequence[Thread] = ()

    def site_of(self, stack: Stack) -> int:
        return self.sites.setdefault(stack, len(self.sites) + 1) if stack else 0


@dataclass
class RebuiltJob:
    ranks: list[RebuiltRank]
    groups: list[RebuiltGroup] = field(default_factory=list)
    silent: list[int] = field(default_factory=list)  # These ranks left no dump or log.
    device_stopped: list[int] = field(default_factory=list)
    overflowed: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_group(self, group: RebuiltGroup) -> int:
        self.groups.append(group)
        return len(self.groups) - 1
