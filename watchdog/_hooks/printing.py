"""Shortens an uncaught HangError as it is printed, so that each host logs it in full only once.

Only the printed text changes. The error keeps its message, for handlers and error trackers.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from .. import _native as native


@contextlib.contextmanager
def saying_once() -> Iterator[None]:
    """Shortens the copies of the latest verdict that the block writes to sys.stderr."""
    if sys.stderr is None or (forms := native.forms_of_verdict()) is None:
        yield
        return
    whole, short, _ = forms
    original = sys.stderr
    sys.stderr = shortening = _Shortening(original, whole, short)
    try:
        yield
    finally:
        if sys.stderr is shortening:
            sys.stderr = original


def shorten_launchers_error() -> None:
    """Shortens the traceback that torch's `@record` has left for torchrun's summary."""
    given = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not given or (forms := native.forms_of_verdict()) is None:
        return
    whole, short, prints_whole = forms
    turns = iter([prints_whole])
    # The file may be missing, or in a format of the job's own.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        recorded = json.loads(Path(given).read_bytes())
        extra = recorded["message"]["extraInfo"]
        shortened = _shorten(extra["py_callstack"], whole, short, lambda: next(turns, False))
        if shortened != extra["py_callstack"]:
            extra["py_callstack"] = shortened
            # Torchrun may end this rank at any moment, and fails on a file that is half written.
            draft = Path(f"{given}.{os.getpid()}")
            draft.write_text(json.dumps(recorded))
            draft.replace(given)


class _Shortening:
    """Wraps a stream, and shortens our message in it. Nothing is buffered, since a hook may end the
    process as it prints."""

    def __init__(self, stream: TextIO, whole: bytes, short: bytes) -> None:
        self._stream, self._whole, self._short = stream, whole, short

    def write(self, text: str) -> int:
        self._stream.write(_shorten(text, self._whole, self._short, native.take_turn_to_print))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _shorten(text: str, whole: bytes, short: bytes, stays_whole: Callable[[], bool]) -> str:
    """Replaces each copy of a message. Its lines may have a prefix, such as torch's "[rank0]: "."""
    lines = whole.decode(errors="replace").split("\n")
    if len(lines) == 1 or lines[0] not in text:
        return text

    def replace(copy: re.Match[str]) -> str:
        prefix = copy.groups()[-1]
        return (
            copy[0]
            if stays_whole()
            else short.decode(errors="replace").replace("\n", f"\n{prefix}")
        )

    return re.sub(r"\n(.*?)".join(map(re.escape, lines)), replace, text)
