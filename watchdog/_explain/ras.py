"""Reads what NCCL's RAS client prints, as text or as JSON.

RAS knows processes, and their ranks within each communicator. The largest is taken for the world.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from .._torch.flight_recorder import Call, Group, Signature, State, op_family
from .model import MOST_RANKS, Evidence

MARK = "Group     Comms     Nodes"  # RAS's text always has this heading.
Process = tuple[str, int]  # RAS knows a process by its node and its pid.

_GROUP = re.compile(r"(?m)^.*?\b(\d+) +\d+ +\d+ +\d+(?:-\d+)? +(\d{1,7}) +\d+ +[A-Z]+ +[A-Z]+ *$")
_HEADING = re.compile(r"#(\d+)-\d+ \(([0-9a-f]+)\) ([A-Z]+)")
_OPERATION = re.compile(r"different (\w+) operation counts")
_COUNT = re.compile(r"(?:launched up to operation (\d{1,15})|not launched any operations)")
_RANK = re.compile(r"Rank (\d{1,7}) .*?-- (?:GPU \S+ managed by process (\d{1,9}) on node (\S+))?")
_PROCESS = re.compile(r"Process (\d{1,9}) on node (\S+) managing")


@dataclass
class Communicator:
    name: str
    size: int
    processes: dict[int, Process] = field(default_factory=dict)  # The key is the rank in it.
    counts: dict[str, dict[int, int]] = field(default_factory=dict)  # The keys are op and rank.
    missing: dict[int, Literal["dead", "frozen"]] = field(default_factory=dict)
    failed: list[int] = field(default_factory=list)


def from_json(document: dict[str, Any]) -> list[Communicator]:
    communicators = []
    for each in document["communicators"]:
        communicator = Communicator(str(each["hash"]).removeprefix("0x"), int(each["size"]))
        communicators.append(communicator)
        for member in (*each["ranks"], *each["missing_ranks"]):
            rank, status = int(member["rank"]), member.get("status", {})
            communicator.processes[rank] = str(member["host"]), int(member["pid"]) % (1 << 31)
            for op, count in member.get("collective_counts", {}).items():
                communicator.counts.setdefault(op, {})[rank] = int(count) % (1 << 56)
            if status.get("considered_dead") or status.get("unresponsive"):
                communicator.missing[rank] = "dead" if status["considered_dead"] else "frozen"
            elif status.get("async_error") not in (None, 0, 7):  # NCCL's code 7 means in progress.
                communicator.failed.append(rank)
    return communicators


def from_text(text: str) -> list[Communicator]:
    """Parses RAS's text, which lists only faulty communicators, and their ranks that differ."""
    text = text[text.rindex(MARK) :]
    sizes = {group: min(int(size), MOST_RANKS + 1) for group, size in _GROUP.findall(text)}
    before, *parts = _HEADING.split(text)
    dead = {(node, int(pid)) for pid, node in _PROCESS.findall(before.partition("DEAD\n")[2])}
    found: dict[str, Communicator] = {}
    for group, name, kind, body in zip(*(parts[at::4] for at in range(4)), strict=True):
        communicator = found.setdefault(name, Communicator(name, sizes.get(group, 0)))
        ranks = _read_ranks(body.partition("Warnings\n")[0], communicator)
        if kind == "INCOMPLETE":
            for rank in ranks:
                is_dead = communicator.processes.get(rank) in dead
                communicator.missing[rank] = "dead" if is_dead else "frozen"
        elif kind == "ERROR":
            communicator.failed += ranks
    world = max(sizes.values(), default=0)
    is_listed = any(each.size == world for each in found.values())
    return [*found.values(), *([] if is_listed else [Communicator("", world)])]


def _read_ranks(body: str, communicator: Communicator) -> list[int]:
    ranks: list[int] = []
    counts: dict[int, int] = {}
    # This has the count of each op that most ranks share, which RAS prints first.
    usual: dict[str, int] = {}
    op, count = "", 0
    for line in body.splitlines():
        if operation := _OPERATION.search(line):
            counts = communicator.counts.setdefault(op := operation[1], {})
        if op and (launched := _COUNT.search(line)):
            usual.setdefault(op, count := int(launched[1] or 0))
        if rank := _RANK.search(line):
            ranks.append(int(rank[1]))
            counts[ranks[-1]] = count
            if rank[2]:
                communicator.processes[ranks[-1]] = rank[3], int(rank[2])
    for op, count in usual.items():
        present = (it for it in range(communicator.size) if it not in communicator.missing)
        communicator.counts[op] = dict.fromkeys(present, count) | communicator.counts[op]
    return ranks


def hand_over_ras(communicators: list[Communicator], evidence: Evidence) -> None:
    world = max((each.size for each in communicators), default=0)
    evidence.state_world_size(world)
    evidence.shows_health = True
    whole = [each for each in communicators if each.size == world]
    ranks = {process: rank for each in reversed(whole) for rank, process in each.processes.items()}
    for (host, pid), rank in ranks.items():
        if rank in range(world):
            own = evidence.rank(rank)
            own.host, own.pid = own.host or host, own.pid or pid
    for communicator in communicators:
        members = {
            at: ranks.get(
                communicator.processes.get(at, ("", 0)), at if communicator.size == world else -1
            )
            for at in range(communicator.size)
        }
        if all(rank in range(world) for rank in members.values()):
            _add_communicator(communicator, members, evidence)
        else:
            _describe(communicator, evidence)
    evidence.gaps.append(
        "whether RAS's counts stay as they are (ask it twice); its largest communicator was taken "
        "for the world"
    )


def _describe(communicator: Communicator, evidence: Evidence) -> None:
    lowest = {
        min(it, key=it.__getitem__)
        for it in communicator.counts.values()
        if len({*it.values()}) > 1
    }
    for rank in [*communicator.missing, *communicator.failed, *lowest][:1]:
        host, pid = communicator.processes.get(rank, ("an unknown node", 0))
        evidence.failure = (
            f"RAS shows process {pid} on {host} as missing, failed or behind in communicator "
            f"{communicator.name}, but not its global rank. `ncclras --format json` has it"
        )


def _add_communicator(
    communicator: Communicator, members: dict[int, int], evidence: Evidence
) -> None:
    for at, ending in communicator.missing.items():
        if at in members:
            evidence.rank(members[at]).ending = ending
    if failed := [members[at] for at in communicator.failed if at in members]:
        evidence.failure = f"RAS shows an NCCL error on rank {failed[0]}, so see its log"
        evidence.findings.append(f"{evidence.failure}.")
    present = [at for at in members if at not in communicator.missing]
    counts = {op: it for op, it in communicator.counts.items() if all(at in it for at in present)}
    least = {op: min((it[at] for at in present), default=0) for op, it in counts.items()}
    listed, agreed = sorted(members.values()), sum(least.values())
    for at in present:
        ahead = Counter({op: it[at] - least[op] for op, it in counts.items() if it[at] > least[op]})
        # The op that this rank is ahead by is known only if all its extra calls have the same.
        op = op_family(next(iter(ahead))) if ahead.total() == 1 or len(ahead) == 1 else ""
        calls = [Call(agreed + 1, Signature(op), State.QUEUED)] if ahead else []
        group = Group(communicator.name, communicator.name[:16], True, listed, calls=calls)
        group.count, group.is_numbered = agreed + ahead.total(), False
        if not (own := evidence.rank(members[at])).has_dump:
            own.groups.append(group)
