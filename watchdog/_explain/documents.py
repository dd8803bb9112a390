"""Reads pickles and JSON in worker processes: files are many, and a damaged one may crash."""

from __future__ import annotations

import contextlib
import gc
import json
import multiprocessing
import os
import re
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, NamedTuple

import msgspec

from .._build import load_core
from .._outputs.terminal import CommandError
from .._reports.schema import Report, SchemaError, check_document, read_limited, unpasted
from .._torch import flight_recorder
from .._torch.flight_recorder import DumpError, Group
from .inputs import DAMAGE, Input, Kind, opened

_MOST_WORKERS = 8
_WORKER_MEMORY = 3 << 29
_SMALL_JOB = 256  # With more dumps than this, fewer calls are kept from each, to save memory.


class Document(NamedTuple):
    """Holds what a file turned out to be. A file of no use leaves every field empty."""

    groups: list[Group] | None = None  # A dump has these groups.
    report: Report | None = None
    ras: dict[str, Any] | None = None
    is_log: bool = False  # The file is a log that only starts with a JSON object.
    problem: str = ""  # The text continues a sentence that starts with the file's name


class _MoreThanJson(Exception):
    pass


def read_documents(inputs: list[Input]) -> Iterator[tuple[Input, Document]]:
    if not inputs:
        return
    load_core()  # The workers need the core, and must not each build it.
    is_small = len(inputs) <= _SMALL_JOB
    read = partial(_read, recent=2000 if len(inputs) <= 32 else 256 if is_small else 16)
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, len(inputs))
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, initializer=_prepare_worker)
    try:
        yield from zip(inputs, pool.map(read, inputs, chunksize=1 if is_small else 16), strict=True)
    except BrokenProcessPool:
        raise CommandError("a pickle or JSON file is so damaged that reading it crashed.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker() -> None:
    gc.disable()  # The collector would spend longer on a dump's objects than making them takes.
    # A small pickle can ask for any amount of memory, so we cap it. setrlimit raises ValueError if
    # the process already has a lower cap.
    with open("/proc/self/statm") as file, contextlib.suppress(ValueError):
        used = int(file.read().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + _WORKER_MEMORY,) * 2)


def _read(file: Input, recent: int) -> Document:
    try:
        with opened(file.path) as (stream, _):
            content = read_limited(stream, file.size)
        is_pickle = file.kind is Kind.PICKLE
        document = flight_recorder.load_pickle(content) if is_pickle else _load_json(content)
        if flight_recorder.is_dump(document):
            stacks = 4 * recent if recent > 16 else 3
            return Document(
                flight_recorder.read_groups(document, recent=recent, most_stacks=stacks)
            )
        if isinstance(document, dict) and "communicators" in document and not is_pickle:
            return Document(ras=document)
        if isinstance(document, dict) and {"schema", "cause"} <= document.keys() and not is_pickle:
            return Document(report=check_document(document, Report))
        return Document()
    except _MoreThanJson:
        return Document(is_log=True)
    except (DumpError, SchemaError) as error:
        return Document(problem=str(error))
    except DAMAGE as error:
        return Document(problem=f"is a compressed file that is cut short or damaged ({error})")
    except OSError as error:
        return Document(problem=f"cannot be read: {error.strerror}")
    except MemoryError:
        return Document(problem="needs more memory than any dump should")


def _load_json(content: bytes) -> Any:
    if b'"communicators_count"' in content[:1000]:
        # NCCL 2.28.9 leaves out a comma when a rank is dead.
        content = re.sub(rb'([\d"el}\]])(\s*\n\s*["{])', rb"\1,\2", content)
    try:
        # We use msgspec, because the json module takes twice as long over a dump.
        return msgspec.json.decode(
            unpasted(content.decode(json.detect_encoding(content), "replace"))
        )
    except (msgspec.DecodeError, RecursionError) as error:
        if "trailing characters" in str(error):
            raise _MoreThanJson from None
        raise DumpError(f"is JSON that is cut short or damaged ({error})") from None
