"""Sees changes through a parameter's `.data`, which its version counter does not count."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from .._hooks.patches import Patches
from .._torch import private


class Aliases:
    """Keeps the tensors that `.data` has returned, since each has a counter of its own."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self._weights = weights
        self._ids: set[int] = set()
        self._taken: dict[int, list[torch.Tensor]] = {}
        self._replaced: set[int] = set()

    def _is_watched(self, parameter: torch.Tensor) -> bool:
        self._ids = self._ids or set(map(id, self._weights))
        return id(parameter) in self._ids and not is_lazy(parameter)

    def note_read(self, parameter: torch.Tensor, alias: torch.Tensor) -> None:
        if self._is_watched(parameter) and not alias.is_inference():
            self._taken.setdefault(id(parameter), []).append(alias)

    def note_write(self, parameter: torch.Tensor, value: object) -> None:
        """Module.to() assigns each parameter to itself if it has nothing to do."""
        if self._is_watched(parameter) and value is not parameter:
            taken = self._taken.get(id(parameter), [])
            if not any(value is each for each in taken):
                self._replaced.add(id(parameter))
                taken.clear()  # An alias would keep the old memory alive.

    def changed(self) -> set[int]:
        """Returns the ids of the parameters that have changed."""
        written = (key for key, each in self._taken.items() if any(private.versions_in(each)))
        return self._replaced.union(written)


def install(patches: Patches, current: Callable[[], Aliases | None]) -> None:
    def make(original: Any) -> property:
        def read(parameter: Parameter) -> Any:
            alias = original.__get__(parameter)
            if (aliases := current()) is not None:
                aliases.note_read(parameter, alias)
            return alias

        def write(parameter: Parameter, value: object) -> None:
            if (aliases := current()) is not None:
                aliases.note_write(parameter, value)
            original.__set__(parameter, value)

        return property(*map(torch.compiler.disable, (read, write)))

    patches.replace(Parameter, "data", make)
