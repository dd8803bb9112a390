"""Reads from a function's bytecode which variables hold values left from earlier code."""

import dis
from types import CodeType
from typing import NamedTuple

_MOST_BYTES = 4096  # Decoding a longer function would use up the time for reading variables.
_VARIABLE_OPS = ("_FAST", "_DEREF", "_NAME", "_GLOBAL")


class Stale(NamedTuple):
    from_ended_loops: set[str]
    being_replaced: set[str]


def stale_variables(code: CodeType, line: int) -> Stale:
    """Finds the variables that only loops above `line` set, and those that `line` will assign."""
    lines = {at: number for start, end, number in code.co_lines() for at in range(start, end, 2)}
    stores: dict[str, set[int]] = {}
    loaded, ended = set(), set[int]()
    for each in dis.get_instructions(code) if len(code.co_code) <= _MOST_BYTES else ():
        if each.opname == "FOR_ITER":
            body = range(each.offset, each.argval, 2)
            last = max(lines.get(at) or 0 for at in body)
            ended.update(body if last < line else ())
        for action, name in _accesses(each):
            if action == "STORE":
                stores.setdefault(name, set()).add(each.offset)
            elif lines.get(each.offset) == line:
                loaded.add(name)
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return Stale(
        {name for name, at in stores.items() if at <= ended and name not in arguments},
        {name for name, at in stores.items() if line in map(lines.get, at) and name not in loaded},
    )


def _accesses(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """Returns pairs such as ("STORE", "loss"). Since Python 3.13, an instruction may make two."""
    if not any(each in instruction.opname for each in _VARIABLE_OPS):
        return []
    actions = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
    names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return list(zip(actions, names, strict=False))
