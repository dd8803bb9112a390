"""Turns the evidence into the ranks, groups and waits that the watchdog would have seen."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..._flight_recorder import UNKNOWN, Call, Signature, State
from ..phrases import ranks_phrase
from .model import Evidence, LooseWait, RankEvidence
from .progress_of_groups import (
    ROOTED,
    SharedGroup,
    collectives,
    find_outdated,
    find_stopped_devices,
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

_SET_UP = ("init_process_group", "new_group")


def rebuild(evidence: Evidence) -> RebuiltJob:
    """It adds to the evidence's `gaps` what it has had to assume."""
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
        self._may_blame_silence = True
        self._groups = self._current_groups()
        self._waiting = self._find_waiting()
        self._stopped = find_stopped_devices(self._groups)
        if self._waiting <= self._stopped or evidence.has_only_young_calls:
            self._stopped = set()
        self._waiting -= self._stopped
        counted = self._waiting | self._stopped
        self._loose = {
            rank: own.wait
            for rank, own in evidence.ranks.items()
            if own.wait and rank not in counted
        }
        busy = self._waiting | self._loose.keys()
        self._idle = [rank for rank in range(self._size) if rank not in busy]
        self._calls_of: dict[int, list[tuple[Call, RebuiltWait]]] = defaultdict(list)
        self.job = RebuiltJob([self._rank(rank) for rank in range(self._size)])
        self.job.device_stopped = sorted(self._stopped)
        for group in self._groups:
            self._add_group(group)
        self._order_waits()
        self._release_passed_transfers()
        self._add_loose_waits()
        self._judge_silence()

    def _current_groups(self) -> list[SharedGroup]:
        evidence = self._evidence
        groups = share_groups(evidence, self._size)
        if outdated := find_outdated(groups):
            evidence.gaps.append(
                f"the job went on after the dump of {ranks_phrase(sorted(outdated))} was taken"
            )
            evidence.may_hide_ranks = True
            forget_unfinished(groups)
        elif all(map(_has_all_level, groups)):
            if evidence.has_only_young_calls:
                forget_unfinished(groups)
            elif any(it.unfinished(rank) for it in groups for rank in it.records):
                evidence.gaps.append("for how long, unless a log says: a busy job looks the same")
        elif [group for group in groups if reopen_failed_calls(group)]:
            evidence.gaps.append(
                "whether the last calls failed, which Gloo records only from torch 2.15 on: the "
                "dumps are taken to be from after the job stopped"
            )
        return groups

    def _find_waiting(self) -> set[int]:
        """A job in which only overtaken transfers are open may just have left them so."""
        open_calls = [
            (rank, call, group.is_on_device)
            for group in self._groups
            for rank, record in group.records.items()
            for call in record.calls
            if call.is_unfinished
        ]
        firm = {rank for rank, call, _ in open_calls if not _may_be_unawaited(call)}
        return firm | {rank for rank, _, is_on_device in open_calls if is_on_device and firm}

    def _rank(self, rank: int) -> RebuiltRank:
        if (own := self._evidence.ranks.get(rank)) is None:
            return RebuiltRank()
        rebuilt = RebuiltRank(
            "live" if own.says_something else "unknown",
            own.host,
            own.pid,
            crash=own.crash,
            threads=own.threads,
            workers=own.workers,
        )
        if own.ending == "dead" or own.ending == "frozen":
            rebuilt.presence = own.ending
        return rebuilt

    def _may_be_needed(self) -> Sequence[int]:
        """By a group of unknown members. Of many idle ranks, most would be outside it."""
        if len(self._idle) <= max(1, self._size // 8):
            return self._idle
        self._may_blame_silence = False
        return [rank for rank in self._idle if self.job.ranks[rank].presence == "unknown"]

    def _add_group(self, group: SharedGroup) -> None:
        members, label = group.members, group.label
        is_waited_on = any(it.is_unfinished for own in group.records.values() for it in own.calls)
        if members is None:
            members = sorted(group.records)
            last_calls = {_last_collective(group, rank) for rank in members}
            if (
                is_waited_on and len(last_calls) == 1
            ):  # Whoever is missing has left no record of it.
                self._evidence.gaps.append(f"which ranks are in group {label}")
                members, label = sorted({*members, *self._may_be_needed()}), ""
        if any(
            it.signature.op in ROOTED for rank in group.records for it in group.unfinished(rank)
        ):
            self._evidence.gaps.append("the roots of calls, which torch does not record")
        index = self.job.add_group(RebuiltGroup(label, members, group.is_on_device))
        has_dumps = any(self._evidence.ranks[rank].has_dump for rank in group.records)
        for rank in members if is_waited_on else group.records:
            own = self._evidence.ranks.get(rank)
            if rank in group.records:
                # A log tells less of a call than a dump, so the two would never look alike.
                self._add_lane(group, index, rank, own is not None and own.has_dump == has_dumps)
            elif own is not None and self._would_show(own, group, has_dumps):
                self.job.ranks[rank].lanes.append(RebuiltLane(index, 0))
        if len(group.records) <= 256:
            self._count_sites(group, index)

    @staticmethod
    def _would_show(own: RankEvidence, group: SharedGroup, has_dumps: bool) -> bool:
        """Whether what is known of a rank would show a call of its own on this group."""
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
        # The oldest stands for those after it, and the newest shows who has not got as far.
        for call in dict.fromkeys(unfinished[:1] + unfinished[-1:]):
            self._add_wait(rank, call, RebuiltWait("collective", index, rebuilt_call(call)))
        self._add_transfers(group, rank, lane)

    def _add_transfers(self, group: SharedGroup, rank: int, lane: RebuiltLane) -> None:
        """No record counts them by pair, so the open sends and receives are paired in order."""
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
        """Over the calls that every member still shows, for the first divergence."""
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

    def _order_waits(self) -> None:
        calls = [call for pairs in self._calls_of.values() for call, _ in pairs]
        newest = max((call.time_ns for call in calls), default=0)
        knows_starts = any(call.state is State.STARTED for call in calls)
        for rank, pairs in self._calls_of.items():
            waits, previous = self.job.ranks[rank].waits, 0
            for call, wait in sorted(pairs, key=lambda pair: pair[0].time_ns):
                waits.append(wait)
                wait.older_by_ms = (newest - call.time_ns) // 1_000_000 if call.time_ns else 0
                if self.job.groups[wait.group].is_on_device:
                    wait.started = call.state is State.STARTED or not knows_starts
                    wait.behind = previous if call.state is State.QUEUED else 0
                    # What a later call has overtaken is on a stream of its own.
                    previous = previous if call.is_overtaken else len(waits)

    def _release_passed_transfers(self) -> None:
        """An open transfer does not hold a rank up if a peer has run on past the same one."""
        for group in self._groups:
            ahead: dict[tuple[str, int], int] = {}
            for rank in group.records:
                for call, _ in self._calls_of.get(rank, ()):
                    if _may_be_unawaited(call):
                        key = call.signature.op, call.seq
                        ahead[key] = max(ahead.get(key, 0), group.counts[rank])
            for rank in group.records if ahead else ():
                pairs = self._calls_of.get(rank, ())
                if all(
                    ahead.get((call.signature.op, call.seq), 0) > group.counts[rank]
                    for call, _ in pairs
                ):
                    for _, wait in pairs:
                        wait.holds = False

    def _add_loose_waits(self) -> None:
        """They all meet in one group, with whichever ranks might be needed."""
        if not self._loose:
            return
        loose = self._loose
        seems_default = any(wait.seems_default for wait in loose.values())
        needed = self._idle if seems_default else self._may_be_needed()
        index = self.job.add_group(RebuiltGroup("", sorted({*loose, *needed}), False))
        # Unless every rank is in one, the calls may differ only because some are further on.
        commonest = Counter(wait.op for wait in loose.values()).most_common(1)[0][0]
        is_comparable = len(loose) == self._size and all(map(_is_comparable, loose.values()))
        is_comparable &= commonest not in ROOTED or len(loose) == 2
        self._evidence.gaps.append(
            "the group, number and size of a call that only a stack or a timeout shows"
            + ("; these were taken to be on the default group" if seems_default else "")
        )
        for rank in needed:
            if self.job.ranks[rank].presence == "live":
                self.job.ranks[rank].lanes.append(RebuiltLane(index, 0))
        for rank, wait in loose.items():
            rebuilt = self.job.ranks[rank]
            peer = UNKNOWN if wait.peer is None else wait.peer
            call = RebuiltCall(
                1, 0, Signature(wait.op, peer=peer), rebuilt.site_of(wait.stack), False
            )
            lane = RebuiltLane(index, 1, [call] if is_comparable else [])
            kind = wait.op if wait.op in _SET_UP else "collective"
            if wait.peer is not None:
                kind, lane = "transfer", RebuiltLane(index, 0, last_transfers=[call])
            after_ms = self._evidence.ranks[rank].timed_out_after_ms
            rebuilt.lanes.append(lane)
            rebuilt.waits.append(RebuiltWait(kind, index, call, timed_out_after_ms=after_ms))

    def _judge_silence(self) -> None:
        evidence, job = self._evidence, self.job
        owns = evidence.ranks.values()
        job.overflowed = [
            rank for rank, own in evidence.ranks.items() if own.ending == "overflowed"
        ]
        silent = [rank for rank, each in enumerate(job.ranks) if each.presence == "unknown"]
        if not silent or not any(each.waits for each in job.ranks):
            return
        evidence.gaps.insert(0, f"what {ranks_phrase(silent)} did")
        if evidence.may_hide_ranks or not self._may_blame_silence or 2 * len(silent) > self._size:
            return
        job.silent = [rank for rank in silent if not evidence.ranks[rank].has_damaged_dump]
        # A rank that times out closes its connections too, and so does one that has failed.
        is_explained = any(own.timed_out_after_ms or own.crash or own.ending for own in owns)
        if job.silent and any(own.saw_peer_leave for own in owns) and not is_explained:
            evidence.gaps.append("whether the rank that is gone was killed, or ended early")
            for rank in job.silent:
                job.ranks[rank].presence = "dead"


def _has_all_level(group: SharedGroup) -> bool:
    """Every member has made the same number of calls, and no transfer is open."""
    calls = (it for record in group.records.values() for it in record.calls)
    is_whole = len(group.records) == len(group.members or group.records)
    has_transfer = any(it.is_unfinished and it.signature.is_transfer for it in calls)
    return is_whole and len(set(group.counts.values())) <= 1 and not has_transfer


def _may_be_unawaited(call: Call) -> bool:
    return call.signature.is_transfer and call.is_overtaken


def _bytes_to_compare(call: Call, group: SharedGroup, rank: int) -> int:
    """Only the sole open transfer of a rank is sure to be the one that its peer's meets."""
    is_sole = sum(it.is_unfinished for it in group.records[rank].calls[-64:]) == 1
    if is_sole and group.is_on_device and not call.is_overtaken and call.signature.bytes >= 0:
        return call.signature.bytes
    return 0 if call.signature.op == "send" else 1 << 62


def _is_comparable(wait: LooseWait) -> bool:
    return wait.seems_default and wait.op not in ("", "send", "recv", *_SET_UP)


def _last_collective(group: SharedGroup, rank: int) -> Iterable[object]:
    calls = collectives(group.records[rank])
    return group.counts[rank], calls[-1].signature if calls else None
