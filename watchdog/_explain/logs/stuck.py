"""Judges what was printed while a job was stuck: stacks, and lists of missing ranks."""

from __future__ import annotations

import re
from collections import defaultdict

from ..._reports.phrases import listed, ranks_phrase
from ..._torch.flight_recorder import Stack, op_family
from ..model import MOST_RANKS, Evidence, LooseWait, Thread, Verdict
from ..stacks import is_in_signal_handler, likely_wait_in, place_of, seems_to_await_device, wait_in
from .errors import is_launchers
from .events import Event

# A thread whose innermost frame is in one of these library files is not waiting for the GPU.
_WAITS_ON_HOST = re.compile(
    r"/(?:threading|queues?|selectors|connection|socket|ssl|subprocess|dataloader)\.py$"
)


def judge_stall(stall: Event) -> Verdict:
    """Blames the ranks that Horovod's stall warning lists as missing for every tensor."""
    lists = [set(map(int, re.findall(r"\d{1,7}", it))) for it in stall.fields.values()]
    if not lists:
        return Verdict("Horovod waits for some ranks, and lists none as missing", "stalled")
    missing = sorted(set.intersection(*lists))
    names = listed(list(stall.fields), 2)
    if not missing:
        return Verdict(f"Horovod waits for {names}, and no one rank is missing from all", "stalled")
    headline = f"{ranks_phrase(missing)} did not submit {names} to Horovod, and the others wait"
    return Verdict(headline, "stalled", missing)


def judge_barrier(
    error: Event, absent: str, waits: list[Event], evidence: Evidence
) -> Verdict | None:
    """Blames the ranks that a monitored barrier lists, unless they were waiting in another call."""
    missing = set(map(int, re.findall(r"\d{1,7}", absent)))
    waiting = {it.process.rank for it in waits if "monitoredBarrier" not in it.text}
    if None in waiting or missing <= waiting or is_in_signal_handler(_stack(error)):
        return None
    # The group's first rank raises this error, and numbers the others within the group.
    is_whole = max(missing) + 1 == evidence.world_size
    wait = wait_in(_stack(error))
    may_pass_group = bool(_stack(error)) and not (wait and wait.seems_default)
    if error.process.rank or max(missing) >= MOST_RANKS or (may_pass_group and not is_whole):
        evidence.gaps.append("the members of that group, and so the global numbers of those ranks")
        who = f"{ranks_phrase(sorted(missing))} of its group"
        return Verdict(f"a monitored barrier failed while waiting for {who}", "stalled")
    if not (is_whole or wait):
        evidence.gaps.append("the barrier's group, which was taken to have all ranks")
    suspects = sorted(missing - waiting)
    headline = f"{ranks_phrase(suspects)} did not reach a monitored barrier in time"
    return Verdict(headline, "stalled", suspects)


def may_be_rank(stack: Stack) -> bool:
    """Returns false for the stack of a launcher or of a DataLoader's worker."""
    is_worker = any(it.function == "_worker_loop" for it in stack)
    return bool(stack) and not is_worker and not is_launchers(stack)


def judge_stacks(stacks: list[Event], evidence: Evidence) -> Verdict | None:
    """Diagnoses printed stacks. Returns None if they go to the core's rules instead, which needs
    the rank of each."""
    evidence.gaps.append("whether the job stays where it is: a stack shows only one moment")
    evidence.findings += places(stacks)
    waiting = [it for it in stacks if _wait_in(_stack(it))]
    elsewhere = [it for it in stacks if not _wait_in(_stack(it))]
    stuck = _not_waiting_for_gpu(elsewhere, waiting)
    if unclear := {*map(id, elsewhere)} - {*map(id, stuck)}:
        who = listed([_name(it) for it in elsewhere if id(it) in unclear], 2)
        evidence.gaps.append(
            f"whether {who} only waited for the GPU, as in loss.item(): these stacks have no "
            "source lines, so use --pid"
        )
    ranks = [it.process.rank for it in stacks]
    if None in ranks:
        evidence.gaps.append("the rank of each stack: save each in a file such as rank3.txt")
    elif evidence.has_dumps or (stuck and not unclear):
        evidence.may_hide_ranks = True
        for event in stacks:
            own = evidence.rank(event.process.rank or 0)
            if own.has_dump or id(event) not in unclear:
                own.threads = own.threads or [Thread("", "", _stack(event))]
                own.wait = own.wait or _wait_in(_stack(event))
        return None
    if not waiting or not 0 < 2 * len(stuck) <= len(stacks):
        return Verdict("cannot tell: these stacks single out no process")
    names = listed([_name(it) for it in stuck])
    headline = f"{names}: stuck {place_of(_stack(stuck[0]))}, while others wait"
    suspects = [it.process for it in stuck]
    unranked = [(it.host, it.pid) for it in suspects if it.rank is None]
    return Verdict(
        headline, "stalled", sorted({it.rank for it in suspects if it.rank is not None}), unranked
    )


def _not_waiting_for_gpu(elsewhere: list[Event], waiting: list[Event]) -> list[Event]:
    """Returns the stacks that cannot be blocked behind a collective, as `loss.item()` would be."""
    idle = [_stack(it) for it in waiting if it.fields.get("state") == "idle"]
    # NCCL only queues a collective, so ranks that all sleep in one are using a CPU backend.
    calls = [it[0].function for it in idle if it[0].file.endswith("/distributed_c10d.py")]
    if waiting and sum(op_family(it) not in ("", "barrier") for it in calls) == len(waiting):
        return elsewhere
    # CUDA spins while it waits, so py-spy marks the thread active, unless the job has changed that.
    spins = not any(map(seems_to_await_device, idle))
    return [
        it
        for it in elsewhere
        if (spins and it.fields.get("state") == "idle")
        or (_WAITS_ON_HOST.search(_stack(it)[0].file) and not _stack(it)[0].is_users)
    ]


def places(events: list[Event]) -> list[str]:
    """Says where the processes were, with one sentence for each place."""
    names = defaultdict(list)
    for event in events:
        if stack := _stack(event):
            wait = _wait_in(stack)
            names[(f"in {wait.op or 'a wait'} " if wait else "") + place_of(stack)].append(
                _name(event)
            )
    return [f"Seen {place}: {listed(each)}." for place, each in names.items()][:4]


def _wait_in(stack: Stack) -> LooseWait | None:
    """Returns the stack's wait in a collective, or for the GPU, where a stuck NCCL call blocks."""
    on_device = LooseWait("", stack, seems_default=True) if seems_to_await_device(stack) else None
    return likely_wait_in(stack) or on_device


def _stack(event: Event) -> Stack:
    return event.error.stack if event.error else tuple(event.frames)


def _name(event: Event) -> str:
    is_unnamed = event.process.is_anonymous
    return f"the process at {event.path}:{event.line}" if is_unnamed else str(event.process)
