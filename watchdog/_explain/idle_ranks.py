"""Finds the ranks that are not known to wait, and decides when a missing record blames them."""

from __future__ import annotations

from collections.abc import Collection

from .._reports.phrases import ranks_phrase
from .model import Evidence
from .rebuilt_job import RebuiltJob


class IdleRanks:
    def __init__(self, job: RebuiltJob, waiting: Collection[int]) -> None:
        self._job = job
        self.all = [rank for rank in range(len(job.ranks)) if rank not in waiting]
        self._silent = [rank for rank in self.all if job.ranks[rank].presence == "unknown"]
        self._are_all_needed = True

    def that_may_be_needed(self) -> list[int]:
        """Returns the ranks that do not wait, as possible members of a group whose members are
        unknown. If they are many, only a few that left no record are returned."""
        if len(self.all) <= max(1, len(self._job.ranks) // 8):
            return self.all
        self._are_all_needed = False
        # A few ranks without a record are enough to keep the diagnosis from blaming others.
        return self._silent[:8]

    def judge_silence(self, evidence: Evidence) -> None:
        job, silent, owns = self._job, self._silent, evidence.ranks.values()
        job.overflowed = [it for it, own in evidence.ranks.items() if own.ending == "overflowed"]
        if not silent or not any(each.waits for each in job.ranks):
            return
        evidence.gaps.insert(0, f"what {ranks_phrase(silent)} did")
        # A launcher also ends ranks that were only waiting, before they could log that.
        are_few = len(silent) == 1 if evidence.was_stopped else 2 * len(silent) <= len(job.ranks)
        if evidence.may_hide_ranks or not self._are_all_needed or not are_few:
            return
        job.silent = [rank for rank in silent if not evidence.ranks[rank].is_excused]
        if len(job.silent) > 1:
            evidence.gaps[0] += ", of which some may only have been waiting too"
        # A closed connection proves a death only if no timeout or failure of a rank explains it.
        is_explained = any(
            it.timed_out_after_ms or it.crash or it.ending or it.is_excused for it in owns
        )
        if job.silent and any(own.saw_peer_leave for own in owns) and not is_explained:
            evidence.gaps.append("whether the rank that is gone was killed, or ended early")
            for rank in job.silent:
                job.ranks[rank].presence = "dead"
