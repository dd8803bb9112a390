"""Compares the members' records of each group, to learn what no single record says."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._torch.flight_recorder import Call, Group, State
from .model import Evidence
from .stacks import is_in_signal_handler

# No member finishes one of these ops before every member has made its call.
_NEEDS_ALL = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
# Some members may finish one of these ops before the others have made their calls.
ROOTED = ("broadcast", "reduce", "gather", "scatter")


@dataclass
class SharedGroup:
    """Joins the records that all members have of one backend of one group."""

    label: str
    is_on_device: bool
    members: Sequence[int] | None  # The members are None if no record lists them.
    records: dict[int, Group] = field(default_factory=dict)  # The key is the rank.
    counts: dict[int, int] = field(default_factory=dict)  # Each rank has made so many collectives.

    def unfinished(self, rank: int) -> list[Call]:
        return [call for call in collectives(self.records[rank]) if call.is_unfinished]


def collectives(record: Group) -> list[Call]:
    return [call for call in record.calls if not call.signature.is_transfer]


def share_groups(evidence: Evidence, world_size: int) -> list[SharedGroup]:
    shared: dict[tuple[str, bool], SharedGroup] = {}
    records = [(rank, it) for rank, own in sorted(evidence.ranks.items()) for it in own.groups]
    for rank, record in sorted(records, key=lambda pair: pair[1].is_on_device is None):
        kinds = [record.is_on_device] if record.is_on_device is not None else [True, False]
        # A record without calls shows no backend, so we take that of the rank's other calls, or of
        # its peers.
        own = {it.is_on_device for it in evidence.ranks[rank].groups} - {None}
        kinds = [kind for kind in kinds if not own or kind in own]
        kind = next((it for it in kinds if (record.name, it) in shared), kinds[0])
        group = shared.setdefault((record.name, kind), SharedGroup(record.label, kind, None))
        group.records.setdefault(rank, record)
        group.members = group.members or record.members
    for group in shared.values():
        if group.label == "default":
            group.members = group.members or range(world_size)
        _count(group)
    return list(shared.values())


def _count(group: SharedGroup) -> None:
    """Sets each rank's count of collectives. Without calls, it is derived from torch's counter."""
    records = group.records.values()
    offsets = {
        it.count - it.last_enqueued for it in records if it.count and it.last_enqueued is not None
    }
    has_transfers = any(it.has_transfers for it in records)
    offset = offsets.pop() if len(offsets) == 1 and not has_transfers else None
    first_open = min((it[0].seq for it in map(group.unfinished, group.records) if it), default=1)
    for rank, record in group.records.items():
        if record.count is not None:
            group.counts[rank] = record.count
        elif offset is not None and record.last_enqueued is not None:
            group.counts[rank] = record.last_enqueued + offset
        else:  # The rank is in none of this group's calls, or its record would list one.
            group.counts[rank] = first_open - 1


def reopen_failed_calls(group: SharedGroup) -> bool:
    """Marks as unfinished the calls that seem to have failed, and returns whether there were any.

    Gloo before torch 2.15 records a failed call like a finished one, so only the counts show it.
    """
    counts = set(group.counts.values())
    if len(counts) != 2:
        return False
    agreed, reopened = min(counts), False
    behind = [it for rank, it in group.records.items() if group.counts[rank] == agreed]
    if 2 * len(behind) > len(group.records) and all(
        it.calls and it.calls[-1].signature.op in ROOTED for it in behind
    ):
        agreed -= 1  # Most likely a few ranks got past a call in which the majority failed.
    for record in group.records.values():
        for at, call in enumerate(record.calls):
            if call.state is State.ENDED and call.seq > agreed:
                record.calls[at], reopened = call._replace(state=State.QUEUED), True
    return reopened


def forget_late_calls(group: SharedGroup) -> None:
    """Drops calls made after the job had failed, as by a SIGTERM handler, which are no mismatch."""
    firsts = [it[0] for it in map(group.unfinished, group.records) if it]
    failed = min(firsts, key=lambda it: it.time_ns, default=None)
    for rank, record in group.records.items() if failed else ():
        late = [it for it in group.unfinished(rank) if failed and _is_late(it, failed)]
        if late and record.count is not None:
            record.calls = [it for it in record.calls if it.time_ns < late[0].time_ns]
            record.count = group.counts[rank] = late[0].seq - 1


def _is_late(call: Call, failed: Call) -> bool:
    is_after_timeout = 0 < failed.timeout_ms < (call.time_ns - failed.time_ns) / 1e6
    return is_after_timeout or (is_in_signal_handler(call.stack) and call is not failed)


def forget_unfinished(groups: list[SharedGroup]) -> None:
    for record in (it for group in groups for it in group.records.values()):
        record.calls = [
            it._replace(state=State.ENDED) if it.is_unfinished else it for it in record.calls
        ]


def find_outdated(groups: list[SharedGroup]) -> set[int]:
    """Returns the ranks whose dump lacks a call that a peer has finished, and so is outdated."""
    outdated: set[int] = set()
    for group in groups:
        done = (
            call.seq
            for record in group.records.values()
            for call in record.calls
            if call.state is State.DONE and call.signature.op in _NEEDS_ALL
        )
        latest = max(done, default=0)
        outdated |= {
            rank for rank, it in group.records.items() if it.count is not None and it.count < latest
        }
    return outdated


def find_stopped_devices(groups: list[SharedGroup]) -> set[int]:
    """Returns the ranks that show calls as unfinished which their peers have finished.

    After a CUDA error, torch can no longer ask a GPU what it has finished.
    """
    passed: Counter[int] = Counter()
    one_is_enough: set[int] = set()
    for group in groups:
        if not group.is_on_device or not group.records:
            continue
        unfinished = {rank: group.unfinished(rank) for rank in group.records}
        finished = max(
            it[0].seq - 1 if it else group.counts[rank] for rank, it in unfinished.items()
        )
        reached = min(finished, *group.counts.values())
        behind = {
            rank: [it for it in calls if it.seq <= reached and it.signature.op in _NEEDS_ALL]
            for rank, calls in unfinished.items()
        }
        ranks = [rank for rank, calls in behind.items() if calls]
        passed.update({rank: len(behind[rank]) for rank in ranks})
        # One such call counts only for a minority: a rank that fails within a call may leave some
        # of its peers finished and others not.
        if 2 * len(ranks) <= len(group.records):
            one_is_enough.update(ranks)
    return {rank for rank, count in passed.items() if count > 1} or one_is_enough
