"""Reads a dump of torch's Flight Recorder, from torch 2.5 on. It imports no torch.

Only a dump's unfinished calls and its last ones are looked at closely: it has thousands.
"""

from __future__ import annotations

import enum
import functools
import io
import itertools
import json
import math
import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._build import load_core

UNKNOWN = -1  # This value stands for a count, a size or a peer that no record gives.
_INCOMPARABLE = -2  # A coalesced call has this size, since it may match several calls of a peer.
_MOST_UNFINISHED = 256
_MOST_FRAMES = 96
_DTYPES = {
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "Float8_e4m3fn": ("float8_e4m3fn", 1),
    "Float8_e5m2": ("float8_e5m2", 1),
}

Entry = dict[str, Any]


class DumpError(ValueError):
    """The message continues a sentence that starts with the file's name."""


class Frame(NamedTuple):
    file: str
    function: str
    line: int
    text: str = ""

    @property
    def is_users(self) -> bool:
        """Guesses from its path whether a file is the user's. It may be on another machine."""
        return bool(load_core().seems_user_file(self.file))


Stack = tuple[Frame, ...]  # The innermost frame comes first.


class State(enum.Enum):
    DONE = enum.auto()
    ENDED = enum.auto()  # Gloo before torch 2.15 does not say whether the call failed.
    QUEUED = enum.auto()
    STARTED = enum.auto()  # Torch records this only under TORCH_NCCL_ENABLE_TIMING.


class Signature(NamedTuple):
    op: str  # The op is a family's name, or "" if it is unknown.
    dtype: str = ""
    elements: int = UNKNOWN
    bytes: int = UNKNOWN  # All ranks must agree on this size.
    peer: int = UNKNOWN  # The peer of a send or a receive is a rank within the group.

    @property
    def is_transfer(self) -> bool:
        return self.op in ("send", "recv")


class Call(NamedTuple):
    seq: int  # A group numbers its collectives apart from its sends and receives.
    signature: Signature
    state: State
    stack: Stack = ()
    time_ns: int = 0
    thread: str = ""  # The thread is named by Python's ident.
    is_overtaken: bool = False  # A later call of this rank has finished.
    timeout_ms: int = 0

    @property
    def is_unfinished(self) -> bool:
        return self.state in (State.QUEUED, State.STARTED)

    @property
    def may_be_unawaited(self) -> bool:
        return self.signature.is_transfer and self.is_overtaken


@dataclass
class Group:
    """Holds one rank's record of one backend of one group."""

    name: str
    label: str
    # The value is True for a GPU backend, and None if no call shows the backend.
    is_on_device: bool | None = None
    members: Sequence[int] | None = None
    local_id: int = UNKNOWN  # A process gives its later groups larger ids.
    count: int | None = None  # The rank has made this many collectives, if its calls tell.
    last_enqueued: int | None = None  # Torch's own count may include sends and receives.
    has_transfers: bool = False
    is_numbered: bool = True  # The calls have the numbers that torch gives them.
    calls: list[Call] = field(default_factory=list)  # The oldest call comes first.


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise DumpError(f"is refused: it is a pickle that names {module}.{name}, not plain data")


def load_pickle(content: bytes) -> Any:
    try:
        # Without a buffer to peek into, the unpickler reads each opcode by a call of its own.
        return _PlainData(io.BufferedReader(io.BytesIO(content), 1 << 17)).load()
    except (DumpError, MemoryError):
        raise
    except Exception as error:  # Damaged pickles raise nearly anything.
        raise DumpError(f"is a pickle that is cut short or damaged ({error})") from None


def is_dump(document: object) -> bool:
    return isinstance(document, dict) and bool(
        "version" in document and document.keys() & {"entries", "pg_config"}
    )


def read_groups(dump: dict[str, Any], *, recent: int, most_stacks: int) -> list[Group]:
    """Returns a dump's groups, with the unfinished calls and the `recent` last ones. At most
    `most_stacks` calls keep their stacks, and unfinished ones come first."""
    try:
        return _read_groups(dump, recent, most_stacks)
    except KeyError as error:
        raise DumpError(f"is a dump from before torch 2.5, or damaged: it lacks {error}") from None
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise DumpError(f"is a damaged dump ({error})") from None


def op_family(name: str) -> str:
    return str(load_core().op_family(name))


def group_label(name: str, description: str) -> str:
    if description == "default_pg":
        return "default"
    return name if description in ("", "undefined") else description


def _read_groups(dump: dict[str, Any], recent: int, most_stacks: int) -> list[Group]:
    entries: list[Entry] = dump.get("entries") or []
    last_of = {entry["pg_id"]: entry for entry in entries}
    not_retired = [each for each in entries if not each["retired"] and each["state"] != "completed"]
    only_unfinished = len(not_retired) == len(entries)
    unfinished = _without_finished_parts(not_retired, entries, only_unfinished)

    groups = {local_id: _group_of(entry) for local_id, entry in last_of.items()}
    # Such a dump omits finished calls, so the leftover parts of a coalesced block give no count.
    if only_unfinished:
        for local_id in groups.keys() - {entry["pg_id"] for entry in unfinished}:
            groups[local_id].count = None
    unfinished_ids = {entry["record_id"] for entry in unfinished}
    overtaken_below = _last_finished_id(entries, unfinished_ids, only_unfinished)
    tail = entries[-recent:]
    kept = unfinished[:_MOST_UNFINISHED]
    with_stack = {each["record_id"] for each in [*kept[:2], *tail[-1:], *kept[2:]][:most_stacks]}
    chosen = {entry["record_id"]: entry for entry in (*kept, *tail)}
    for record_id, entry in sorted(chosen.items()):
        has_stack = record_id in with_stack or most_stacks >= len(chosen)
        call = _call_of(entry, record_id in unfinished_ids, has_stack, record_id < overtaken_below)
        _add_call(groups[entry["pg_id"]], call, entry["profiling_name"])
    for local_id in () if only_unfinished else _ids_that_count_batches(tail):
        groups[local_id].calls = [
            call._replace(signature=call.signature._replace(bytes=_INCOMPARABLE))
            for call in groups[local_id].calls
            if call.is_unfinished
        ]
    return _with_config(dump, groups)


def _ids_that_count_batches(entries: list[Entry]) -> set[int]:
    """Returns the ids of the groups in which a batch of sends and receives has taken a collective's
    number. The ranks' numbers drift apart there, and cannot be compared."""
    found, counts = set(), dict[int, int]()
    for entry in entries:
        local_id, count = entry["pg_id"], entry["collective_seq_id"]
        is_nccls_transfer = entry["is_p2p"] and entry["profiling_name"].startswith("nccl:")
        if is_nccls_transfer and count != counts.get(local_id, count):
            found.add(local_id)
        counts[local_id] = count
    return found


def _group_of(last: Entry) -> Group:
    name, description = map(str, last["process_group"])
    return Group(
        name,
        group_label(name, description),
        is_on_device=not last["profiling_name"].startswith("gloo"),
        local_id=int(last["pg_id"]),
        count=_number(last["collective_seq_id"]),
        has_transfers=last["p2p_seq_id"] > 0,
    )


def _number(value: Any) -> int:
    if not 0 <= (number := int(value)) < 1 << 62:
        raise ValueError(f"{number} is no count")
    return number


def _block_of(entry: Entry) -> tuple[int, int, int]:
    return entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]


def _ends_block(entry: Entry) -> bool:
    return not entry["input_sizes"] and entry["profiling_name"].endswith("coalesced")


def _without_finished_parts(
    not_retired: list[Entry], entries: list[Entry], only_unfinished: bool
) -> list[Entry]:
    """Drops the parts of finished coalesced blocks. The older NCCL backend retires only a block's
    last entry, so the parts look unfinished."""
    if not any(entry["profiling_name"].startswith("nccl:") for entry in not_retired[:1]):
        return not_retired
    open_blocks = {_block_of(entry) for entry in not_retired if _ends_block(entry)}
    if not only_unfinished:
        blocks = {
            _block_of(each) for each in entries if not each["input_sizes"] and _ends_block(each)
        }
    else:
        # This dump omits the entries that end finished blocks, so we assume that a group with one
        # batch of sends and receives batches all of them.
        keys = [_block_of(entry) for entry in entries]
        blocks = open_blocks | {key for key, after in itertools.pairwise(keys) if key == after}
        batching = {key[0] for key in blocks if key[2] > 0}
        blocks |= {
            _block_of(each) for each in entries if each["is_p2p"] and each["pg_id"] in batching
        }
    finished = blocks - open_blocks
    return [entry for entry in not_retired if _block_of(entry) not in finished]


def _last_finished_id(entries: list[Entry], unfinished_ids: set[int], only_unfinished: bool) -> int:
    record_id = int(entries[-1]["record_id"]) if entries else 0
    while record_id in unfinished_ids:
        record_id -= 1
    return record_id if only_unfinished or record_id >= entries[0]["record_id"] else UNKNOWN


def _call_of(entry: Entry, is_unfinished: bool, has_stack: bool, is_overtaken: bool) -> Call:
    signature = _signature_of(entry)
    if is_unfinished:
        state = State.STARTED if entry["state"] == "started" else State.QUEUED
    else:
        state = State.ENDED if entry["retired"] and entry["state"] != "completed" else State.DONE
    return Call(
        _number(entry["p2p_seq_id" if signature.is_transfer else "collective_seq_id"]),
        signature,
        state,
        _stack_of(entry.get("frames") or ()) if has_stack else (),
        _number(entry["time_created_ns"]),
        str(entry.get("thread_id", "")),
        is_overtaken,
        _number(max(entry.get("timeout_ms", 0), 0)) if is_unfinished else 0,
    )


def _add_call(group: Group, call: Call, name: str) -> None:
    """Appends the call to the group. A coalesced block becomes one call, of unknown size."""
    last = group.calls[-1] if group.calls else None
    is_part = last is not None and not last.signature.is_transfer and last.seq == call.seq
    if not call.signature.is_transfer and last is not None and is_part:
        ends_transfers = name.endswith(":coalesced") and last.state != call.state
        op = call.signature.op if name.endswith("_coalesced") else last.signature.op
        block = last._replace(signature=Signature(op, bytes=_INCOMPARABLE))
        group.calls[-1] = last if ends_transfers else block
    elif not name.endswith(":coalesced"):
        group.calls.append(call)


@functools.lru_cache(maxsize=4096)
def _op_and_peer(name: str) -> tuple[str, int]:
    op, _, ends = name.partition(":")[2].partition(" ")
    peer = re.fullmatch(r"\d+(?:->|<-)(\d{1,7})", ends)
    return op_family(op), int(peer[1]) if peer else UNKNOWN


def _signature_of(entry: Entry) -> Signature:
    op, peer = _op_and_peer(entry["profiling_name"])
    side = "input" if entry["input_sizes"] else "output"
    if op == "barrier" or not entry[f"{side}_sizes"]:
        return Signature(op, peer=peer)
    elements = _elements(entry[f"{side}_sizes"])
    dtype, width = _DTYPES.get(entry[f"{side}_dtypes"][0], ("", 0))
    name = entry["profiling_name"]
    if name.endswith("coalesced") and len(entry["input_sizes"]) > 1 and not name.startswith("gloo"):
        return Signature(op, dtype, elements, _INCOMPARABLE)
    # The inputs of an all_gather may be uneven, but every rank has the same total.
    agreed = _elements(entry["output_sizes"]) if op == "all_gather" else elements
    may_differ = op in ("all_to_all", "scatter") or width == 0
    return Signature(op, dtype, elements, UNKNOWN if may_differ else agreed * width, peer)


def _elements(shapes: list[list[int]]) -> int:
    return _number(sum(math.prod(map(int, shape[:64])) for shape in shapes)) & ((1 << 59) - 1)


def _stack_of(frames: Sequence[dict[str, Any]]) -> Stack:
    python = (each for each in frames if each["filename"].endswith((".py", ">")))
    stack = [
        Frame(each["filename"], str(each["name"]), int(each["line"]) & 0x7FFFFFFF)
        for each in python
    ]
    return tuple(stack[:_MOST_FRAMES])


@functools.lru_cache(maxsize=256)
def _members(text: str) -> Sequence[int] | None:
    ranks = tuple(map(_number, json.loads(text)))
    evenly = range(ranks[0], ranks[-1] + 1, max(ranks[1] - ranks[0], 1)) if ranks[1:] else range(0)
    return (evenly if len(evenly) == len(ranks) and tuple(evenly) == ranks else ranks) or None


def _with_config(dump: dict[str, Any], by_id: dict[int, Group]) -> list[Group]:
    """Adds each group's members. A second init_process_group repeats names, and the last wins."""
    by_name = {(each.name, each.is_on_device): each for _, each in sorted(by_id.items())}
    # Groups built apart from the default group have no names, so none can be told apart.
    groups = [each for each in by_name.values() if each.name]
    # Gloo before torch 2.15 lists one group, without a name.
    config = {name: each for name, each in (dump.get("pg_config") or {}).items() if name}
    for name in config.keys() - {group.name for group in groups}:
        groups.append(Group(str(name), group_label(str(name), str(config[name]["desc"]))))
    status = {int(key): each for key, each in (dump.get("pg_status") or {}).items()}
    ids = _ids_by_name(groups, status)
    for group in groups:
        if group.name in config:
            group.members = _members(str(config[group.name]["ranks"]))
        if (own := status.get(ids.get(group.name, group.local_id))) is not None:
            group.last_enqueued = _number(max(int(own["last_enqueued_collective"]), 0))
    return groups


def _ids_by_name(groups: list[Group], status: dict[int, Any]) -> dict[str, int]:
    """Returns the id in `pg_status` of each group's name. Only a call links the two, but both rise
    in the order of new_group, so we pair them by order."""
    if len(groups) != len(status) or not all(each.name.isdecimal() for each in groups):
        return {}
    ids = dict(zip(sorted((each.name for each in groups), key=int), sorted(status), strict=True))
    return ids if all(each.local_id in (UNKNOWN, ids[each.name]) for each in groups) else {}
