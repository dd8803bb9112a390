"""Lets all ranks skip a training step that has failed on any of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from .._session import session

if TYPE_CHECKING:
    from .._steps.block import Block

_Classes = type[Exception] | tuple[type[Exception], ...]


class step:
    """A training step that takes effect on all ranks or on none. Every rank must enter each one.

        with watchdog.step(model, optimizer) as step:
            model(batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if not step.skipped:
            scheduler.step()

    The ranks agree just before the last optimizer runs, or else at the block's end. After a fault
    up to there, each leaves the block, gets its state back and has its process groups repaired.
    While the watchdog is off or only warns, the block just runs.

    Args:
        parts: The modules and optimizers that the block uses, and any other object with a
            `state_dict` that it changes before its last optimizer runs. Lists are unpacked.
        skip_on: The exceptions that skip the step. The default is running out of memory,
            MismatchError, DeadlockError, StallError and TransportError.
        keep_copy: Whether to copy parameters and optimizer state, so that a step can be skipped
            after an optimizer has run. By default that is done for all optimizers but the last.
        max_consecutive: The cause is raised if more steps than this are skipped in a row.
        max_share: The cause is raised if more than this share of the last 100 steps are skipped.

    Attributes:
        skipped: Whether the step was skipped, which is the same on all ranks.
        cause: Why it was skipped, with the rank and the line, or None.
    """

    __module__ = "watchdog"

    def __init__(
        self,
        *parts: object,
        skip_on: _Classes | None = None,
        keep_copy: bool | None = None,
        max_consecutive: int = 5,
        max_share: float = 0.2,
    ) -> None:
        if isinstance(skip_on, type):
            skip_on = (skip_on,)
        if skip_on is not None and not (
            isinstance(skip_on, tuple) and all(map(_is_exception_class, skip_on))
        ):
            raise TypeError(f"skip_on must be a tuple of Exception's subclasses, not {skip_on!r}")
        if not isinstance(max_consecutive, int) or max_consecutive < 0:
            raise ValueError(f"max_consecutive must be a count, not {max_consecutive!r}")
        if not isinstance(max_share, int | float) or not 0 <= max_share <= 1:
            raise ValueError(f"max_share must be between 0 and 1, not {max_share!r}")
        self._parts = parts
        self._rules = skip_on, keep_copy, max_consecutive, max_share
        self._block: Block | None = None
        self.cause: str | None = None

    @property
    def skipped(self) -> bool:
        return self.cause is not None

    def skip(self) -> NoReturn:
        """Leaves the block, and makes all other ranks leave it too."""
        if self._block is None:
            raise RuntimeError(
                "step.skip() works only in its block, and while the watchdog is on and may raise"
            )
        self._block.skip()

    # The two ends look for a verdict themselves, as a signal would leave them half done.
    @session.shield
    def __enter__(self) -> step:
        self.cause = None
        if session.settings is not None and session.settings.raises and session.is_running():
            self._block = _find_begin()(self._parts, self._rules, sys._getframe(1))
        return self

    @session.shield
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        block, self._block = self._block, None
        if block is not None:
            self.cause = block.end(error, sys._getframe(1))
        return self.cause is not None


@functools.cache
def _find_begin() -> Callable[..., Block]:
    """Imports what needs torch, and only once, because an import statement costs microseconds."""
    from .._runtime import lifecycle
    from .._steps import block

    return functools.partial(block.begin, lifecycle.patches)


def _is_exception_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)
