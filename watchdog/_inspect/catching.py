"""Reads a frame's bytecode, to tell whether its handlers catch an exception or pass it on."""

import dis
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

_ENDS_HANDLING = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "POP_EXCEPT")
_RAISES = ("RERAISE", "RAISE_VARARGS")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_ALWAYS_JUMPS = ("JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_FORWARD")


class WithStatement(NamedTuple):
    """Names a `with` statement by its frame's `f_lasti` during the call of `__enter__`."""

    frame: FrameType
    offset: int

    def is_real(self) -> bool:
        """Returns False if `__enter__` was called by hand, as ExitStack does, or on Python 3.10."""
        return _handlers_of(self.frame.f_code).handler_of_with(self.offset) is not None

    def has_body_at(self, offset: int) -> bool:
        return _handlers_of(self.frame.f_code).is_in_body(self.offset, offset)


class OwnBlock(NamedTuple):
    """Describes the open block of watchdog.step(), whose `with` is no handler of the job's."""

    statement: WithStatement
    skips_deadlock: bool


# The _steps package replaces this with a function that finds the open watchdog.step() block.
find_own_block: Callable[[], OwnBlock | None] = type(None)


def may_catch_timeout(innermost: FrameType) -> bool:
    """Returns whether the thread may catch torch's timeout error, if that is raised in this frame.
    A watchdog.step() block that would skip the step for a deadlock too does not count."""
    if sys.version_info < (3, 11):  # Python 3.10's code objects have no table of handlers.
        return True
    block = find_own_block()
    for frame, _ in traceback.walk_stack(innermost):
        own = (
            block
            if block and block.statement.frame is frame and block.statement.is_real()
            else None
        )
        if frame.f_code.co_exceptiontable and _handlers_of(frame.f_code).may_catch(frame, own):
            return True
        if own and own.skips_deadlock:
            return False
    return False


def will_raise_again(handler: FrameType) -> bool:
    """Returns whether every way out of the block in which this frame handles an exception raises.

    sys.exc_info() is the same in `except` and `finally`, so this follows the bytecode. An outer
    frame may still catch the exception: the answer may choose words, but must never end a job.
    """
    return _handlers_of(handler.f_code).always_raises_from(handler.f_lasti)


def _reachable(starts: Iterable[int], successors: Callable[[int], Iterable[int]]) -> Iterator[int]:
    pending, seen = list(starts), set()
    while pending:
        if (index := pending.pop()) not in seen:
            seen.add(index)
            yield index
            pending.extend(successors(index))


class _Handlers:
    """Analyses the `except`, `finally` and `with` blocks of one function."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self._table = getattr(bytecode, "exception_entries", ())  # Python 3.10 has no such table.
        self._steps = list(bytecode)
        self._index_at = {step.offset: index for index, step in enumerate(self._steps)}

    def handler_of_with(self, offset: int) -> int | None:
        """Returns where the `with` whose `__enter__` is called at this offset calls `__exit__`."""
        index = self._index_of(offset)
        names = self._steps[index - 1].opname, self._steps[index].opname
        if names[1] != "BEFORE_WITH" and names != ("LOAD_SPECIAL", "CALL"):
            return None
        return next((at + 1 for at in self._handler_for(self._steps[index + 1].offset)), None)

    def is_in_body(self, entry: int, offset: int) -> bool:
        """Returns whether `offset` is in the body of the `with` at `entry`, past its `as`."""
        binding = self._steps[self._index_of(entry) + 1 : self._index_of(offset)]
        handlers = _reachable(
            self._handler_for(offset), lambda at: self._handler_for(self._steps[at].offset)
        )
        return any(it.opname.startswith(("STORE_", "POP_TOP")) for it in binding) and any(
            at + 1 == self.handler_of_with(entry) for at in handlers
        )

    def may_catch(self, frame: FrameType, own: OwnBlock | None) -> bool:
        """Follows every path from the frame's handler, to see whether one drops the error."""
        own_exit = self.handler_of_with(own.statement.offset) if own else None

        def successors(index: int) -> Iterable[int]:
            if own and index == own_exit:
                return () if own.skips_deadlock else (self._reraise_after(index),)
            return self._successors(index, frame)

        return any(map(self._drops_error, _reachable(self._handler_for(frame.f_lasti), successors)))

    def always_raises_from(self, offset: int) -> bool:
        start = self._index_of(offset)
        # We assume that a context manager does not swallow the exception.
        if self._steps[start].opname == "WITH_EXCEPT_START":
            return True
        names = (self._steps[index].opname for index in _reachable([start], self._next_steps))
        return not any(name == "POP_EXCEPT" or name.startswith("RETURN_") for name in names)

    def _index_of(self, offset: int) -> int:
        return max(index for at, index in self._index_at.items() if at <= offset)

    def _reraise_after(self, index: int) -> int:
        return next(it for it in self._from(index) if self._steps[it].opname == "RERAISE")

    def _next_steps(self, index: int) -> Iterator[int]:
        """Yields the instructions that may run after this one, if no exception intervenes."""
        step = self._steps[index]
        # Python 3.10 lists the set-up of a nested `try` among the jumps.
        if step.opcode in _JUMPS and not step.opname.startswith("SETUP_"):
            yield self._index_at[step.argval]
        if step.opname not in _ALWAYS_JUMPS + _RAISES:
            yield index + 1

    def _handler_for(self, offset: int) -> Iterator[int]:
        return (self._index_at[it.target] for it in self._table if it.start <= offset < it.end)

    def _drops_error(self, index: int) -> bool:
        step = self._steps[index]
        if step.opname == "RAISE_VARARGS":
            return step.arg != 0  # Raising another error counts, since that may be SystemExit(0).
        is_clean_up = step.opname == "POP_EXCEPT" and self._steps[index + 1].opname == "RERAISE"
        return step.opname in _ENDS_HANDLING and not is_clean_up

    def _successors(self, index: int, frame: FrameType) -> Iterator[int]:
        step = self._steps[index]
        if step.opname in _RAISES:
            yield from self._handler_for(step.offset)
        elif step.opname == "WITH_EXCEPT_START" and _is_torchs(frame.f_globals.get("__name__")):
            # None of the context managers that torch uses itself suppresses an error.
            yield self._reraise_after(index)
        elif step.opname == "CHECK_EXC_MATCH" and not self._may_match(index, frame):
            branch = next(it for it in self._from(index) if self._steps[it].opcode in dis.hasjrel)
            yield self._index_at[self._steps[branch].argval]
        else:
            yield from self._next_steps(index)

    def _from(self, index: int) -> range:
        return range(index, len(self._steps))

    def _may_match(self, check: int, frame: FrameType) -> bool:
        """Returns whether the `except` clause at this instruction may match torch's error."""
        last = self._steps[check - 1]
        end, count = (check - 1, last.argval) if last.opname == "BUILD_TUPLE" else (check, 1)
        for _ in range(count):
            start = end - 1
            while self._steps[start].opname == "LOAD_ATTR":
                start -= 1
            named = self._look_up(start, end, frame)
            if not isinstance(named, type) or named in RuntimeError.__mro__:
                return True
            if _is_torchs(named.__module__) and named.__name__.startswith("Dist"):
                return True
            end = start
        return False

    def _look_up(self, start: int, end: int, frame: FrameType) -> object:
        """Returns the value of a dotted global name, or None. It runs none of the job's code."""
        first, *attributes = self._steps[start:end]
        is_global = first.opname == "LOAD_GLOBAL" or (
            first.opname == "LOAD_NAME" and frame.f_code.co_name == "<module>"
        )
        # A jump into the name means that it is one branch of a longer expression.
        if not is_global or any(it.is_jump_target for it in self._steps[start + 1 : end + 1]):
            return None
        found = frame.f_globals.get(first.argval, frame.f_builtins.get(first.argval))
        for attribute in attributes:
            # Our package's names load on first use, so only getattr finds them.
            is_ours = found is sys.modules[__name__.partition(".")[0]]
            found = (getattr if is_ours else inspect.getattr_static)(found, attribute.argval, None)
        return found


_handlers_of = functools.lru_cache(maxsize=256)(_Handlers)


def _is_torchs(module: object) -> bool:
    return str(module).partition(".")[0] == "torch"
