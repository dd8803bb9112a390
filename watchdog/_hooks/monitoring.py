"""Holds a sys.monitoring tool id, from Python 3.12 on, for as long as no other tool wants it."""

import sys
from collections.abc import Callable
from typing import Any

from .patches import Patches

_NAME = "collective-watchdog"
_SPARE_IDS = (4, 3)  # Python sets the others aside for debuggers, coverage and the like.


def watch_handlers(patches: Patches, callback: Callable[..., object]) -> None:
    """Has Python call `callback` whenever an exception reaches a handler."""
    if (monitoring := getattr(sys, "monitoring", None)) is not None:
        tool = _Tool(monitoring, callback)
        tool.take_id()
        patches.on_undo(tool.free_id)
        patches.wrap(monitoring, "use_tool_id", tool.give_way)
        patches.wrap(monitoring, "get_tool", _hide_our_tool)


def _hide_our_tool(original: Callable[..., Any], tool_id: int, /) -> Any:
    """Reports our tool id as free, because we give it up to any tool that asks for it."""
    return None if (name := original(tool_id)) == _NAME else name


class _Tool:
    def __init__(self, monitoring: Any, callback: Callable[..., object]) -> None:
        self._monitoring, self._callback = monitoring, callback
        self._event = monitoring.events.EXCEPTION_HANDLED
        # We keep the original functions, because watch_handlers is about to wrap them.
        self._owner_of, self._use_id = monitoring.get_tool, monitoring.use_tool_id

    def take_id(self) -> None:
        if (free := self._id_of(None)) is not None:
            self._use_id(free, _NAME)
            self._monitoring.register_callback(free, self._event, self._callback)
            self._monitoring.set_events(free, self._event)

    def free_id(self) -> None:
        # Another tool may have freed our id and taken it, and must then keep it.
        if (own := self._id_of(_NAME)) is not None:
            self._monitoring.set_events(own, 0)
            self._monitoring.register_callback(own, self._event, None)
            self._monitoring.free_tool_id(own)

    def give_way(self, original: Callable[..., Any], tool_id: int, name: str, /) -> None:
        """Frees our id while another tool takes one, so that Python does not refuse that tool."""
        self.free_id()
        try:
            original(tool_id, name)
        finally:
            self.take_id()

    def _id_of(self, owner: str | None) -> int | None:
        return next((each for each in _SPARE_IDS if self._owner_of(each) == owner), None)
