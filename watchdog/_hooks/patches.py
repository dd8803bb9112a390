"""Replaces attributes of torch and Python, in a way that disable() can undo."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import _native as native
from .._session import session
from .._session.errors import HangError


class Patches:
    def __init__(self) -> None:
        self._undoers: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undoers)

    def replace(self, owner: object, name: str, make: Callable[[Any], object]) -> None:
        """Sets `owner.name` to what `make` makes of the present value."""
        original = vars(owner).get(name)  # This is None for an inherited attribute.
        replacement = make(getattr(owner, name))

        def put_back() -> None:
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if original is None else setattr(owner, name, original)

        setattr(owner, name, replacement)
        self.on_undo(put_back)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undoers.append(undo)

    def wrap(self, owner: object, name: str, hook: Callable[..., Any]) -> None:
        """Sends calls of `owner.name` to `hook`, with the original as its first argument."""

        def make(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def wrapper(*arguments: Any, **keywords: Any) -> Any:
                if session.settings is None:  # Other code has kept our wrapper past disable().
                    return original(*arguments, **keywords)
                return hook(original, *arguments, **keywords)

            return wrapper

        self.replace(owner, name, make)

    def before(self, owner: object, name: str, note: Callable[[Any], object]) -> None:
        """Passes the first argument of each call of `owner.name` to `note`, before the call."""

        def hook(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            with harmless(name):
                note(arguments[0] if arguments else None)
            return original(*arguments, **keywords)

        self.wrap(owner, name, hook)

    def after(self, owner: object, name: str, note: Callable[[Any], object]) -> None:
        """Passes `self` of each call of the method `owner.name` to `note`, after the call."""

        def hook(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            with harmless(name):
                note(arguments[0])
            return result

        self.wrap(owner, name, hook)

    def undo(self) -> None:
        while self._undoers:
            self._undoers.pop()()


def caller_of_hook() -> FrameType:
    """Returns the frame that called the wrapped function. Call it directly from a hook."""
    return sys._getframe(3)


class harmless:
    """Turns the watchdog off if our code inside the block raises, so that the job goes on."""

    def __init__(self, where: str) -> None:
        self._where = where

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if error is None or not isinstance(error, Exception) or isinstance(error, HangError):
            return False
        native.report_fault(self._where, repr(error))
        return True
