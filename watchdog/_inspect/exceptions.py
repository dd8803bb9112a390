"""Turns an exception into plain values, which keep none of its frames alive."""

import os
import re
import traceback
from collections.abc import Iterable
from types import FrameType, FunctionType
from typing import TypedDict

from .. import _native as native

_MOST_FRAMES = 128
_PLAIN = str, int
# Torch uses this text when it raises again the error of a DataLoader worker or a model replica.
_RERAISED = re.compile(r"Caught (\w+) (in [^\n]+)\.\nOriginal Traceback[^\n]*\n")
_PRINTED_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)\n(?:    .*\n)*', re.MULTILINE)

Frames = list[tuple[bytes, str, int]]  # A frame is its file, function and line.


class Description(TypedDict):
    type: str
    text: str
    stack: Frames  # The innermost frame comes first.


def describe(error: BaseException, *, has_crashed: bool = False) -> Description:
    native.note_variables_behind(error)
    text, inner = text_and_inner_frames(error, has_crashed=has_crashed)
    frames = inner + frames_of(traceback.walk_tb(error.__traceback__))[::-1]
    return Description(type=type(error).__name__, text=text, stack=frames[:_MOST_FRAMES])


def text_and_inner_frames(error: BaseException, *, has_crashed: bool = False) -> tuple[str, Frames]:
    """Returns an exception's text and, if torch has raised it again, its original frames. Only a
    crash risks a str() that may run job code or wait for a GPU."""
    try:
        text = str(error) if has_crashed or _is_plain(error) else _plain_part(error)
    except Exception:
        text = ""
    if (reraised := _RERAISED.match(text)) is not None:
        last = text.rpartition("Traceback (most recent call last):\n")[2]
        if printed := list(_PRINTED_FRAME.finditer(last)):
            inner = [(os.fsencode(each[1]), each[3], int(each[2])) for each in printed]
            text = f"{last[printed[-1].end() :].partition(':')[2].strip()} ({reraised[2]})"
            return text, inner[::-1]
    return text, []


def _is_plain(error: BaseException) -> bool:
    for each in error.args:
        if not isinstance(each, _PLAIN):
            return False
    return not isinstance(type(error).__str__, FunctionType)


def _plain_part(error: BaseException) -> str:
    return ": ".join(each for each in error.args if isinstance(each, str))


def frames_of(walk: Iterable[tuple[FrameType, int]]) -> Frames:
    return [
        (os.fsencode(frame.f_code.co_filename), frame.f_code.co_name, line or 0)
        for frame, line in walk
    ]
