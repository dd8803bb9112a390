"""Parses schema 1 of reports and of a job's status, as far as the commands read it.

csrc/core/wording/json.cpp writes both. Fields that are not named here are kept and not checked.
"""

from __future__ import annotations

import json
import re
from typing import IO, TypedDict, TypeVar, cast

SCHEMA = 1
NO_CAUSE = "none"  # `explain` reports this cause when it finds nothing wrong.
UNKNOWN_CAUSE = "unknown"  # `explain` reports this cause when it cannot tell.
MOST_BYTES = 256 << 20


class Frame(TypedDict):
    file: str
    line: int
    function: str
    user: bool
    text: str | None


class _AddedToStep(TypedDict, total=False):
    frame: str | None


class Step(_AddedToStep):
    seq: int
    op: str
    call: str
    site: str | None


class TimedStep(TypedDict):
    """Describes one call. Times are in microseconds, and count back from 0 at the report. None
    stands for what has yet to happen."""

    op: str
    call: str
    group: str
    seq: int
    site: str | None
    issued: int
    arrived: int | None
    ended: int | None
    waited_for: int | None
    waited_from: int | None
    waited_until: int | None


class Thread(TypedDict):
    name: str | None
    main: bool
    activity: str | None
    stack: list[Frame]


class _AddedToWorker(TypedDict, total=False):
    number: int | None
    batches: int | None


class Worker(_AddedToWorker):
    pid: int
    sample: int | None
    activity: str | None
    stack: list[Frame]


class Awaited(TypedDict):
    name: str
    pid: int | None
    activity: str | None
    stack: list[Frame]


class Progress(TypedDict):
    steps: int
    backward_passes: int
    batches: int


class SeenException(TypedDict):
    fate: str
    type: str
    text: str
    thread: str | None
    count: int
    stack: list[Frame]


class Clue(TypedDict):
    kind: str
    text: str


class Process(TypedDict):
    rank: int
    world_size: int
    host: str
    pid: int
    frozen: bool
    waits_in: str | None
    seems_default: bool
    peer: int | None
    threads: list[Thread]
    workers: list[Worker]


class SuspectProcess(TypedDict):
    world: str
    rank: int | None
    host: str | None
    pid: int | None


# Reports of the first release lack the fields of the next two classes.
class _AddedToSummary(TypedDict, total=False):
    transfers: list[Step]
    timeline: list[TimedStep]
    awaited: list[Awaited]
    progress: Progress
    exceptions: list[SeenException]


class _AddedToReport(TypedDict, total=False):
    ends_job: bool
    job_id: str | None
    world: str
    suspect_hosts: list[str]
    next_step: str | None
    suspect_processes: list[SuspectProcess]
    clues: list[Clue]
    notes: list[str]  # Only `explain` writes `notes` and `processes`.
    processes: list[Process]


class RankSummary(_AddedToSummary):
    ranks: list[int]
    state: str
    detail: str
    group: str | None
    seq: int | None
    op: str | None
    host: str | None
    pid: int | None
    waits_for: list[int]
    stack: list[Frame]
    history: list[Step]
    threads: list[Thread]
    workers: list[Worker]


class Report(_AddedToReport):
    cause: str
    suspects: list[int]
    group: str | None
    seq: int | None
    op: str | None
    tainted: bool
    diverged_at: int | None
    world_size: int
    time: int
    message: str
    parties: list[RankSummary]


class RankStatus(TypedDict):
    rank: int
    state: str
    host: str | None
    pid: int | None
    collectives: int | None
    wait_share: float | None


class Slowdown(TypedDict):
    text: str


class Timeline(TypedDict):
    rank: int
    calls: list[TimedStep]


class _AddedToStatus(TypedDict, total=False):
    slowdowns: list[Slowdown]
    timelines: list[Timeline]  # A job sends timelines only to `status --trace`.


class Status(_AddedToStatus):
    warning: str | None
    ranks: list[RankStatus]
    parties: list[RankSummary]


class SchemaError(ValueError):
    """The message continues a sentence that starts with the document's name, as in "is empty"."""


_Document = TypeVar("_Document", Report, Status)
# These put msgspec's names of types, and its two kinds of complaint, into plain words.
_TYPE_NAMES = {
    "array": "a list",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "object": "an object",
    "str": "text",
}
_WRONG_TYPE = re.compile(r"Expected `(\w+).*`, got `(\w+)` - at `\$\.(.*)`")
_MISSING = re.compile(r"Object missing required field `(\w+)`(?: - at `\$\.(.*)`)?")


def read_limited(file: IO[bytes], known_size: int) -> bytes:
    """Reads in parts, because one read of the limit would take that much memory for any file."""
    parts, size = [], 0
    while max(size, known_size) <= MOST_BYTES and (part := file.read(1 << 22)):
        parts.append(part)
        size += len(part)
    if max(size, known_size) > MOST_BYTES:
        raise SchemaError(f"is larger than the limit of {MOST_BYTES >> 20} MiB")
    return b"".join(parts)


def unpasted(text: str) -> str:
    """Takes JSON out of a Markdown fence, and undoes the no-break spaces of a web page."""
    if not text.startswith("{") and (fence := re.search(r"```\w*\s*(?=\{)", text)):
        text = re.split(r"\n *```", text[fence.end() :], maxsplit=1)[0]
    # The first branch matches a whole string, whose own no-break spaces stay.
    return (
        re.sub(r'("(?:[^"\\]|\\.)*"?)|\xa0', lambda it: it[1] or " ", text)
        if "\xa0" in text
        else text
    )


def parse(content: bytes, kind: type[_Document]) -> _Document:
    foreign = _foreign(kind)
    try:
        document = json.loads(unpasted(content.decode(json.detect_encoding(content))))
    except json.JSONDecodeError as error:
        raise SchemaError(_why_not_json(error, foreign)) from None
    except UnicodeDecodeError as error:
        if error.end == len(error.object):
            raise SchemaError("is cut short: it ends in the middle of a character") from None
        raise SchemaError(f"{foreign}: it is not UTF-8 or UTF-16 text") from None
    except (RecursionError, ValueError):
        raise SchemaError(f"{foreign}: it is nested too deeply or has an endless number") from None
    return check_document(document, kind)


def check_document(document: object, kind: type[_Document]) -> _Document:
    foreign = _foreign(kind)
    if not isinstance(document, dict) or "schema" not in document:
        raise SchemaError(f"{foreign}: it has no `schema` field")
    schema = document["schema"]
    if type(schema) is not int or schema < SCHEMA:
        raise SchemaError(f"{foreign}: its `schema` is {json.dumps(schema)[:40]}")
    if schema > SCHEMA:
        raise SchemaError(
            f"has schema {schema}, and this release reads schema {SCHEMA}. "
            "Upgrade with `pip install --upgrade collective-watchdog`"
        )
    try:
        import msgspec  # `doctor` imports this module too, and must work without msgspec.
    except ImportError:
        raise SchemaError("cannot be read without msgspec. Run `pip install msgspec`") from None
    try:
        # We only validate here, since the converted copy lacks the fields that we do not name.
        msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise SchemaError(f"{foreign}, or is damaged: {_in_plain_words(str(error))}") from None
    return cast(_Document, document)


def _foreign(kind: type) -> str:
    return f"is not a collective-watchdog {kind.__name__.lower()}"


def _why_not_json(error: json.JSONDecodeError, foreign: str) -> str:
    text = error.doc.strip()
    if not text:
        return "is empty"
    if not text.startswith("{"):
        return f"{foreign}: it is not a JSON object"
    rest = error.doc[error.pos :]
    at_end = error.msg != "Extra data" and not any(mark in rest for mark in ",]}")
    if at_end or error.msg.startswith("Unterminated"):
        return f"is cut short: its JSON stops after {len(text):,} characters"
    return f"is not valid JSON (line {error.lineno}, column {error.colno}): {error.msg}"


def _in_plain_words(complaint: str) -> str:
    if wrong := _WRONG_TYPE.fullmatch(complaint):
        expected, found = (_TYPE_NAMES.get(name, name) for name in wrong.group(1, 2))
        return f"`{wrong[3]}` should be {expected}, and is {found}"
    if missing := _MISSING.fullmatch(complaint):
        return f"`{'.'.join(filter(None, missing.group(2, 1)))}` is missing"
    return complaint
