"""Finds in each rank's log the call that it waited in, for the diagnosis to compare."""

from __future__ import annotations

import re

from ..._torch.flight_recorder import (
    UNKNOWN,
    Call,
    Group,
    Signature,
    Stack,
    State,
    group_label,
    op_family,
)
from ..model import Evidence, LooseWait, RankEvidence
from ..stacks import wait_in
from .events import Event, Kind

_PEER_LEFT = re.compile(r"(closed|reset) by (remote )?peer|remote process exit|Broken pipe")
_TIMEOUT = re.compile(r"(?:\(ms\)=|waiting |after |Barrier in )(\d{1,12})(?:\)| ?ms|( seconds))")
_JOINED = re.compile(r"\d+/(\d{1,7}) clients joined")
_FIELD = re.compile(r"(\w+)=\[?(\d+|\w{1,40})")
# For each op, this field of torch's log has the count of elements that all ranks must agree on.
_AGREED = {"all_reduce": "NumelIn", "reduce_scatter": "NumelIn", "reduce": "NumelIn"}
_AGREED |= {"all_gather": "NumelOut"}


def timeout_of(wait: Event) -> int:
    """Returns the milliseconds after which the wait timed out, or 0 if it failed otherwise."""
    found = _TIMEOUT.search(wait.text)
    return int(found[1]) * (1000 if found[2] else 1) if found else 0


def has_timed_out(wait: Event) -> bool:
    return bool(timeout_of(wait)) or (wait.error is not None and wait.error.type == "TimeoutError")


def add_waits(waits: list[Event], details: list[Event], evidence: Evidence) -> None:
    """Records each rank's wait. `details` has the groups, counts and stacks that torch logged."""
    works = {it.process.rank: it for it in reversed(waits) if "work" in it.fields}
    about = {
        (it.kind, it.process.rank): it
        for it in reversed(details)
        if it.kind is Kind.COUNTS or it.follows(works.get(it.process.rank, it))
    }
    # Torch may name no group. If all calls have one number, and each rank is the same in the group
    # as in the job, we take them to be on one group.
    is_shared = len({_number(_fields(it), "SeqNum") for it in works.values()}) == 1 and all(
        it.process.group_rank == rank for rank, it in works.items()
    )
    # Without a timeout, a silent rank is only at fault if its peers saw it leave by itself.
    has_left = not evidence.was_stopped and any(_PEER_LEFT.search(it.text) for it in waits)
    if waits and not (has_left or evidence.has_dumps or any(map(timeout_of, waits))):
        evidence.may_hide_ranks = True
    for wait in waits:
        # Gloo connects only once all ranks have reached the store, so a silent one was not absent.
        evidence.may_hide_ranks |= "connectFullMesh" in wait.text
        if joined := _JOINED.search(wait.text):
            evidence.state_world_size(int(joined[1]))
        if (rank := wait.process.rank) is None:
            continue
        own = evidence.rank(rank)
        own.timed_out_after_ms = own.timed_out_after_ms or timeout_of(wait)
        if wait is works.get(rank):
            listed = about.get((Kind.CALL_STACK, rank))
            group = _group(wait, about.get((Kind.GROUP, rank)), about.get((Kind.COUNTS, rank)))
            stack = tuple(listed.frames) if listed else ()
            _add_work(_fields(wait), stack, group or ("", "") * is_shared, own)
        elif "work" not in wait.fields:
            _add_echo(wait, own)
    for (kind, rank), event in about.items():
        if kind is Kind.COUNTS and rank is not None:
            _add_counts(event, evidence.rank(rank))


def _fields(event: Event) -> dict[str, str]:
    return dict(reversed(_FIELD.findall(event.text)))


def _number(fields: dict[str, str], name: str) -> int:
    return int(text) if (text := fields.get(name, "")).isdecimal() and len(text) < 16 else UNKNOWN


def _group(work: Event, named: Event | None, counts: Event | None) -> tuple[str, ...]:
    """Returns the name and description of the timed-out call's group, from torch's next lines."""
    if counts and counts.follows(work) and not (named and counts.follows(named)):
        return ("0", "default_pg") if "dump" not in counts.text else ()
    return (named.fields["name"], named.fields.get("about", "")) if named else ()


def _add_work(
    fields: dict[str, str], stack: Stack, group: tuple[str, ...], own: RankEvidence
) -> None:
    op, seq = op_family(fields.get("OpType", "")), _number(fields, "SeqNum")
    is_barrier = op == "all_reduce" and bool(stack) and stack[0].function == "barrier"
    own.wait = own.wait or LooseWait("barrier" if is_barrier else op, stack, "default_pg" in group)
    # Sends and receives, also in a batch, are left out: they are numbered apart from collectives.
    if group and seq > 0 and op not in ("", "send", "recv") and not own.has_dump:
        # Torch logs a barrier as an all_reduce of one element, and not every rank has a stack.
        op = "all_reduce" if op == "barrier" else op
        signature = Signature(
            op, "", _number(fields, "NumelIn"), _number(fields, _AGREED.get(op, ""))
        )
        call = Call(seq, signature, State.QUEUED, stack)
        own.groups.append(Group(group[0], group_label(*group), True, count=seq, calls=[call]))


def _add_echo(event: Event, own: RankEvidence) -> None:
    stack = event.error.stack if event.error else ()
    if "CollectiveFingerPrint" in event.text:  # TORCH_DISTRIBUTED_DEBUG=DETAIL prints both calls.
        fields = _fields(event)
        size = _number(fields, "TensorShape")
        call = Call(
            1, Signature(op_family(fields.get("OpType", "")), "", size, size), State.QUEUED, stack
        )
        own.groups = own.groups or [Group("detail", "", False, count=1, calls=[call])]
    elif own.wait is None or not own.wait.stack:
        wait = wait_in(stack) or LooseWait(own.wait.op if own.wait else "", stack, False)
        is_default = event.fields.get("name") == "0" or bool(own.wait and own.wait.seems_default)
        own.wait = wait._replace(seems_default=is_default or wait.seems_default)
        own.saw_peer_leave = bool(_PEER_LEFT.search(event.text))


def _add_counts(event: Event, own: RankEvidence) -> None:
    if not own.has_dump and all(it.label != "default" for it in own.groups):
        enqueued, completed = (max(int(event.fields[it]), 0) for it in ("enqueued", "completed"))
        calls = [Call(completed + 1, Signature(""), State.QUEUED)] if enqueued > completed else []
        own.groups.append(Group("0", "default", True, count=enqueued, calls=calls))
