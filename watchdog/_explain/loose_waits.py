"""Puts the waits known only from a stack into one group, with the idle ranks that they may need."""

from __future__ import annotations

from collections import Counter

from .._torch.flight_recorder import UNKNOWN, Signature
from .idle_ranks import IdleRanks
from .model import Evidence, LooseWait
from .progress_of_groups import ROOTED
from .rebuilt_job import RebuiltCall, RebuiltGroup, RebuiltJob, RebuiltLane, RebuiltWait

_SET_UP = ("init_process_group", "new_group")


def add_loose_waits(
    job: RebuiltJob, loose: dict[int, LooseWait], idle: IdleRanks, evidence: Evidence
) -> None:
    if not loose:
        return
    seems_default = any(it.seems_default and it.op not in ("send", "recv") for it in loose.values())
    needed = idle.all if seems_default else idle.that_may_be_needed()
    index = job.add_group(RebuiltGroup("", sorted({*loose, *needed}), False))
    evidence.gaps.append(
        "the group, number and size of a call that only a stack or a timeout shows"
        + ("; these were taken to be on the default group" if seems_default else "")
    )
    for rank in set(idle.all) & {*needed, *(it.peer for it in loose.values())}:
        if job.ranks[rank].presence == "live":
            job.ranks[rank].lanes.append(RebuiltLane(index, 0))
    are_comparable = _are_comparable(loose, len(job.ranks))
    for rank, wait in loose.items():
        rebuilt = job.ranks[rank]
        signature = Signature(wait.op, peer=UNKNOWN if wait.peer is None else wait.peer)
        call = RebuiltCall(1, 0, signature, rebuilt.site_of(wait.stack), False)
        lane = RebuiltLane(index, 1, [call] if are_comparable else [])
        kind = wait.op if wait.op in _SET_UP else "collective"
        if wait.peer is not None:
            kind, lane = "transfer", RebuiltLane(index, 0, last_transfers=[call])
        after_ms = evidence.ranks[rank].timed_out_after_ms
        rebuilt.lanes.append(lane)
        rebuilt.waits.append(RebuiltWait(kind, index, call, timed_out_after_ms=after_ms))


def _are_comparable(loose: dict[int, LooseWait], world_size: int) -> bool:
    """Returns whether differing ops mean a mismatch, and not just that some ranks are ahead."""
    ops = Counter(wait.op for wait in loose.values())
    return (
        len(loose) == world_size
        and all(wait.seems_default for wait in loose.values())
        and ops.keys().isdisjoint(("", "send", "recv", *_SET_UP))
        and (ops.most_common(1)[0][0] not in ROOTED or world_size == 2)
    )
