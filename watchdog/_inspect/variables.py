"""Reads the variables of running functions, so that a message can say how the ranks differ."""

import bisect
import collections
import contextlib
import inspect
import itertools
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from .. import _native as native
from .._base import durations
from . import values
from .staleness import stale_variables

_MOST_FRAMES = 48
_MOST_VARIABLES = 96  # At most this many variables are read from one frame.
_MOST_DOTS = 4
_USERS_LINES, _LIBRARYS_LINES = 48, 12
_UNBOUND = object()
_DIFFERS_BY_DESIGN = re.compile(
    r"(?<![a-z])(?<!per_)(rank|pid|device|gpu|process_index)(_id|_idx|_index)?\W*$", re.IGNORECASE
)

Struct = dict[str, object]
# A place is a frame and a line, since a traceback's line may differ from its frame's.
Place = tuple[FrameType, int]


class FrameReader:
    """Gives the fields of FrameState in csrc/core/model/variables.h, in a bounded CPU time."""

    def __init__(self) -> None:
        self.modules: list[object] = []  # These are the nn.Modules that the variables have held.
        self._deadline = time.thread_time() + durations.READ_VARIABLES

    def read(self, stack: Iterable[Place]) -> list[Struct]:
        """Reads the variables of a stack's frames, innermost first in both lists. The user's frames
        are read before the libraries', in case the CPU time runs out."""
        places = [each for each in stack if is_users(each[0]) or _is_librarys(each[0])]
        places = places[::-1][:_MOST_FRAMES]
        states: dict[int, dict[str, Any]] = {}
        for depth in sorted(range(len(places)), key=lambda at: not is_users(places[at][0])):
            if time.thread_time() < self._deadline:
                states[depth] = self._state_of(*places[depth])
        for depth in sorted(states, reverse=True):
            if is_users(places[depth][0]) and time.thread_time() < self._deadline:
                self._add_details(states[depth]["variables"], *places[depth])
        return [states[depth] for depth in sorted(states, reverse=True)]

    def read_main_module(self) -> list[Struct]:
        """Returns the script's globals, which are all that is left once it has ended."""
        named = list(vars(sys.modules["__main__"]).items())
        place = (os.fsencode(sys.argv[0]), "<module>", 0)
        return [{"place": place, "variables": self._variables(named, set())}]

    def _state_of(self, frame: FrameType, line: int | None) -> Struct:
        code = frame.f_code
        most_lines = _USERS_LINES if is_users(frame) else _LIBRARYS_LINES
        return {
            "place": (os.fsencode(code.co_filename), code.co_name, line or 0),
            "variables": self._variables(_named_in(frame), _words_of(code)),
            "source": [{"number": each} for each in _lines_near(code, line or 0, most_lines)],
        }

    def _add_details(self, variables: list[Struct], frame: FrameType, line: int | None) -> None:
        """Adds the attributes that the user's methods name, and marks the variables that hold a
        value from an ended loop or are about to be assigned."""
        known = {each["name"] for each in variables}
        wider = self._variables(_named_in(frame), _words_of(frame.f_code), with_methods=True)
        variables += [each for each in wider if each["name"] not in known]
        del variables[_MOST_VARIABLES:]
        stale = stale_variables(frame.f_code, line or 0)
        for variable in variables:
            owner = re.split(r"[.\[]", str(variable["name"]))[0]
            variable["is_from_ended_loop"] = owner in stale.from_ended_loops
            variable["is_being_replaced"] = owner in stale.being_replaced

    def _variables(
        self, named: Iterable[tuple[str, object]], words: set[str], with_methods: bool = False
    ) -> list[Struct]:
        """Describes these variables, and then their attributes and items that `words` name."""
        found: list[Struct] = []
        pending = collections.deque((name, value, words, 0) for name, value in named)
        opened = set()
        while pending and len(found) < _MOST_VARIABLES and time.thread_time() < self._deadline:
            name, value, words, dots = pending.popleft()
            if name == "_" or name.startswith("__") or not values.is_data(value):
                continue
            described = values.describe(value)
            if not _DIFFERS_BY_DESIGN.search(name):
                found.append({"name": name, **described})
            if dots == _MOST_DOTS or id(value) in opened:
                continue
            opened.add(id(value))
            if values.is_a(value, torch.nn.Module) and not with_methods:
                self.modules.append(value)
            if described["measure"] == native.Measure.OTHER:
                parts, more = values.attributes_named(value, words, with_methods)
                pending += [(f"{name}.{key}", parts[key], more, dots + 1) for key in parts]
            elif values.is_a(value, dict):
                pending += [(f'{name}["{k}"]', v, words, dots + 1) for k, v in _items(value, words)]
        return found


def note_last_frames(stack: Iterable[Place] | None) -> None:
    """Keeps the variables of a rank that is leaving. `stack` is None if its script has ended."""
    with contextlib.suppress(Exception):  # Another thread may be changing what is read.
        reader = FrameReader()
        native.note_last_frames(reader.read_main_module() if stack is None else reader.read(stack))


def is_users(frame: FrameType) -> bool:
    return native.is_user_file(frame.f_code.co_filename)


def _is_librarys(frame: FrameType) -> bool:
    return native.is_library_file(frame.f_code.co_filename)


def _words_of(code: CodeType) -> set[str]:
    """Returns the words by which a function may name an attribute or a key."""
    keys = (each for each in code.co_consts if type(each) is str and each.isidentifier())
    return {*code.co_names, *keys}


def _named_in(frame: FrameType) -> Iterator[tuple[str, object]]:
    """Yields a frame's local variables, and then the globals that its code names."""
    code = frame.f_code
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    own = dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
    for name in own if is_function else ():
        if (value := native.variable_of(frame, name, _UNBOUND)) is not _UNBOUND:
            yield name, value
    yield from _items(frame.f_globals, [each for each in code.co_names if each not in own])


def _items(mapping: Any, keys: Iterable[str]) -> Iterator[tuple[str, object]]:
    for key in sorted(keys):
        if (value := dict.get(mapping, key, _UNBOUND)) is not _UNBOUND:
            yield key, value


def _lines_near(code: CodeType, line: int, most: int) -> list[int]:
    """Returns the numbers of a function's lines of code, mostly from above this one."""
    numbers = {number for _, _, number in code.co_lines() if number}
    body = min(numbers - {code.co_firstlineno} or numbers or {0})
    # A line such as `else:` has no instruction, so the line above each statement is taken too.
    ordered = sorted(each for each in numbers | {it - 1 for it in numbers} if each >= body)
    start = max(bisect.bisect(ordered, line) - most * 2 // 3, 0)
    return list(itertools.islice(ordered, start, start + most))
