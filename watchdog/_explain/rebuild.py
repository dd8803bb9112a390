"""Turns the evidence into the ranks, groups and waits that the watchdog would have seen."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from .._base.durations import CALL_MAY_HAVE_ENDED
from .._reports.phrases import ranks_phrase
from .._torch.flight_recorder import UNKNOWN, Call, Signature, State
from .idle_ranks import IdleRanks
from .loose_waits import add_loose_waits
from .model import Evidence, RankEvidence
from .open_calls import OpenCalls, add_in_order, release_passed_transfers
from .progress_of_groups import (
    ROOTED,
    SharedGroup,
    collectives,
    find_outdated,
    find_stopped_devices,
    forget_late_calls,
    forget_unfinished,
    reopen_failed_calls,
    share_groups,
)
from .rebuilt_job import (
    RebuiltCall,
    RebuiltGroup,
    RebuiltJob,
    RebuiltLane,
    RebuiltRank,
    RebuiltWait,
)


def rebuild(evidence: Evidence) -> RebuiltJob:
    """Builds the job to diagnose, and adds whatever it had to assume to `evidence.gaps`."""
    return _Rebuilder(evidence).job


def world_size_of(evidence: Evidence) -> int:
    listed = {id(it.members): it.members for own in evidence.ranks.values() for it in own.groups}
    highest = max((max(members) for members in listed.values() if members), default=0)
    size = max(evidence.world_size, highest + 1, max(evidence.ranks, default=0) + 1)
    evidence.check_size(size)
    return size


class _Rebuilder:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._size = world_size_of(evidence)
        if self._size == 1 and any(own.wait for own in evidence.ranks.values()):
            self._size, evidence.may_hide_ranks = 2, True  # A rank that waits must have a peer.
        self._are_calls_young = evidence.oldest_call_age < CALL_MAY_HAVE_ENDED
        self._groups = self._current_groups()
        self._waiting = self._find_waiting()
        self._stopped = find_stopped_devices(self._groups)
        if self._waiting <= self._stopped or self._are_calls_young:
            self._stopped = set()
        self._waiting -= self._stopped
        counted = self._waiting | self._stopped
        loose = {
            rank: own.wait
            for rank, own in evidence.ranks.items()
            if own.wait and rank not in counted
        }
        self._calls_of: OpenCalls = defaultdict(list)
        self.job = RebuiltJob([self._rank(rank) for rank in range(self._size)])
        self.job.device_stopped = sorted(self._stopped)
        self._idle = IdleRanks(self.job, self._waiting | loose.keys())
        for group in self._groups:
            self._add_group(group)
        add_in_order(self.job, self._calls_of)
        release_passed_transfers(self._groups, self._calls_of)
        add_loose_waits(self.job, loose, self._idle, evidence)
        self._idle.judge_silence(evidence)

    def _current_groups(self) -> list[SharedGroup]:
        evidence = self._evidence
        groups = share_groups(evidence, self._size)
        for group in groups:
            forget_late_calls(group)
        if outdated := {it for it in find_outdated(groups) if evidence.ranks[it].has_dump}:
            evidence.gaps.append(
                f"the job went on after the dump of {ranks_phrase(sorted(outdated))} was taken"
            )
            is_minority = 2 * len(outdated) <= self._size and not self._are_calls_young
            if is_minority and all(_is_stuck_together(it, outdated) for it in groups):
                # A job may dump now and then, so a rank that has died leaves an old dump.
                for rank in outdated:
                    evidence.ranks[rank].groups, evidence.ranks[rank].has_dump = [], False
                return share_groups(evidence, self._size)
            evidence.may_hide_ranks = True
            forget_unfinished(groups)
        elif all(map(_has_all_level, groups)):
            if self._are_calls_young:
                forget_unfinished(groups)
            elif not evidence.failure and any(
                it.unfinished(rank) for it in groups for rank in it.records
            ):
                evidence.gaps.append("for how long, unless a log says: a busy job looks the same")
        elif [group for group in groups if reopen_failed_calls(group)]:
            evidence.gaps.append(
                "whether the last calls failed, which Gloo records only from torch 2.15 on: the "
                "dumps are taken to be from after the job stopped"
            )
        return groups

    def _find_waiting(self) -> set[int]:
        """Returns the ranks that wait. A send or receive that a later call has overtaken counts
        only on a GPU, and only if some rank surely waits."""
        open_calls = [
            (rank, call, group.is_on_device)
            for group in self._groups
            for rank, record in group.records.items()
            for call in record.calls
            if call.is_unfinished
        ]
        firm = {rank for rank, call, _ in open_calls if not call.may_be_unawaited}
        return firm | {rank for rank, _, is_on_device in open_calls if is_on_device and firm}

    def _rank(self, rank: int) -> RebuiltRank:
        if (own := self._evidence.ranks.get(rank)) is None:
            return RebuiltRank()
        rebuilt = RebuiltRank(
            "live" if own.says_something else "unknown",
            own.host,
            own.pid,
            own.signal,
            crash=own.crash,
            threads=own.threads,
            workers=own.workers,
        )
        if own.ending == "dead" or own.ending == "frozen":
            rebuilt.presence = own.ending
        return rebuilt

    def _add_group(self, group: SharedGroup) -> None:
        members, label = group.members, group.label
        is_waited_on = any(it.is_unfinished for own in group.records.values() for it in own.calls)
        if members is None:
            members = sorted(group.records)
            last_calls = {_last_collective(group, rank) for rank in members}
            # All recorded members made the same call, so the rank that they wait for is unknown.
            if is_waited_on and len(last_calls) == 1:
                self._evidence.gaps.append(
                    f"which ranks are in group {label}" if label else "the group of that call"
                )
                members, label = sorted({*members, *self._idle.that_may_be_needed()}), ""
        if any(
            it.signature.op in ROOTED for rank in group.records for it in group.unfinished(rank)
        ):
            self._evidence.gaps.append("the roots of calls, which torch does not record")
        index = self.job.add_group(RebuiltGroup(label, members, group.is_on_device))
        has_dumps = any(self._evidence.ranks[rank].has_dump for rank in group.records)
        for rank in members if is_waited_on else group.records:
            own = self._evidence.ranks.get(rank)
            if rank in group.records:
                # A log has fewer details of a call than a dump, so the two kinds are not compared.
                self._add_lane(group, index, rank, own is not None and own.has_dump == has_dumps)
            elif own is not None and self._would_show(own, group, has_dumps):
                self.job.ranks[rank].lanes.append(RebuiltLane(index, 0))
        if len(group.records) <= 256:
            self._count_sites(group, index)

    @staticmethod
    def _would_show(own: RankEvidence, group: SharedGroup, has_dumps: bool) -> bool:
        """Returns whether the rank's record would list a call on this group, had it made one."""
        kinds = {it.is_on_device for it in own.groups} - {None}
        if own.has_dump:
            return not kinds or group.is_on_device in kinds
        return bool(own.threads) or (bool(own.groups) and not has_dumps)

    def _add_lane(self, group: SharedGroup, index: int, rank: int, is_comparable: bool) -> None:
        rebuilt, record = self.job.ranks[rank], group.records[rank]
        is_named = bool(self.job.groups[index].label) and record.is_numbered
        lane = RebuiltLane(index, group.counts[rank])
        rebuilt.lanes.append(lane)

        def rebuilt_call(call: Call) -> RebuiltCall:
            seq, site = call.seq if is_named else 0, rebuilt.site_of(call.stack)
            return RebuiltCall(call.seq, seq, call.signature, site, call.state is State.DONE)

        if is_comparable:
            lane.calls = [rebuilt_call(it) for it in collectives(record) if it.signature.op]
        unfinished = group.unfinished(rank)
        if rank in self._stopped and unfinished:
            lane.issued = unfinished[0].seq - 1
        if rank not in self._waiting:
            return
        # We add the oldest call, which blocks the rest, and the newest, to find who lags behind.
        for call in dict.fromkeys(unfinished[:1] + unfinished[-1:]):
            self._add_wait(rank, call, RebuiltWait("collective", index, rebuilt_call(call)))
        self._add_transfers(group, rank, lane)

    def _add_transfers(self, group: SharedGroup, rank: int, lane: RebuiltLane) -> None:
        """Adds a wait for each unfinished send or receive. They are numbered in order for each
        peer, because no record says which send goes with which receive."""
        members = group.members or ()
        opened: Counter[Signature] = Counter()
        last: dict[Signature, RebuiltCall] = {}
        for call in group.records[rank].calls:
            op, *_, peer = call.signature
            is_open = call.is_unfinished and (group.is_on_device or not call.is_overtaken)
            if call.signature.is_transfer and is_open:
                peer = members[peer] if 0 <= peer < len(members) else UNKNOWN
                opened[stream := Signature(op, peer=peer)] += 1
                site = self.job.ranks[rank].site_of(call.stack)
                signature = call.signature._replace(
                    peer=peer, bytes=_bytes_to_compare(call, group, rank)
                )
                last[stream] = RebuiltCall(opened[stream], 0, signature, site, False)
                self._add_wait(rank, call, RebuiltWait("transfer", lane.group, last[stream]))
        lane.last_transfers = list(last.values())

    def _add_wait(self, rank: int, call: Call, wait: RebuiltWait) -> None:
        wait.timed_out_after_ms = self._evidence.ranks[rank].timed_out_after_ms
        self._calls_of[rank].append((call, wait))

    def _count_sites(self, group: SharedGroup, index: int) -> None:
        """Counts calls by stack, so that the core can find where the ranks' code first diverged."""
        lanes = [
            it for rank in group.records for it in self.job.ranks[rank].lanes if it.group == index
        ]
        if not lanes or not all(lane.calls for lane in lanes):
            return
        first = max(lane.calls[0].slot for lane in lanes)
        end = min(
            next((it.slot for it in lane.calls if not it.done), lane.issued + 1) for lane in lanes
        )
        for lane in lanes:
            seqs = defaultdict(list)
            for call in lane.calls:
                if first <= call.slot < end:
                    seqs[call.site].append(call.seq)
            lane.site_counts = [(site, len(it), it[0], it[-1]) for site, it in seqs.items()]


def _is_stuck_together(group: SharedGroup, outdated: set[int]) -> bool:
    """Returns whether all waiting ranks are in the same call, unlike those of a running job."""
    unfinished = (group.unfinished(rank) for rank in group.records if rank not in outdated)
    return len({calls[0].seq for calls in unfinished if calls}) <= 1


def _has_all_level(group: SharedGroup) -> bool:
    """Returns whether all members made equally many calls, with no send or receive open."""
    calls = (it for record in group.records.values() for it in record.calls)
    is_whole = len(group.records) == len(group.members or group.records)
    has_transfer = any(it.is_unfinished and it.signature.is_transfer for it in calls)
    return is_whole and len(set(group.counts.values())) <= 1 and not has_transfer


def _bytes_to_compare(call: Call, group: SharedGroup, rank: int) -> int:
    """Returns a transfer's size, or one that fits any peer if its counterpart is uncertain."""
    is_sole = sum(it.is_unfinished for it in group.records[rank].calls[-64:]) == 1
    if is_sole and group.is_on_device and not call.is_overtaken and call.signature.bytes >= 0:
        return call.signature.bytes
    return 0 if call.signature.op == "send" else 1 << 62


def _last_collective(group: SharedGroup, rank: int) -> Iterable[object]:
    calls = collectives(group.records[rank])
    return group.counts[rank], calls[-1].signature if calls else None
