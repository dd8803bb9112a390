"""Runs at the end of `import torch` under COLLECTIVE_WATCHDOG=1."""

from ._control import enable


def start() -> None:
    enable()
