"""Leaves a block before its first statement, which a context manager has no plain way to do."""

import sys
from types import FrameType
from typing import Any

from .._inspect.catching import WithStatement


class Bypass:
    """Traces the frame until its `with` statement has bound its target, and then raises `error`."""

    def __init__(self, statement: WithStatement, error: BaseException) -> None:
        self._statement, self.error = statement, error
        frame = statement.frame
        self._before = sys.gettrace(), frame.f_trace, frame.f_trace_opcodes
        frame.f_trace, frame.f_trace_opcodes = self._trace, True
        sys.settrace(lambda *_: None)

    def _trace(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if self._statement.has_body_at(frame.f_lasti):
            raise self.error
        return self._trace

    def end(self) -> None:
        """Gives a debugger, or a tool that measures coverage, its own tracing back."""
        frame = self._statement.frame
        trace, frame.f_trace, frame.f_trace_opcodes = self._before
        sys.settrace(trace)
