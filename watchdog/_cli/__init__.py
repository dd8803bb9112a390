"""The `collective-watchdog` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`, which returns the
exit code. Its docstring is its help, and it imports torch only inside `run`.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from . import build

_SUBCOMMANDS = {"build": build}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="collective-watchdog",
        description="Turns a hung torch.distributed job into a named exception on every rank.",
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in _SUBCOMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(_SUBCOMMANDS[arguments.subcommand].run(arguments))
    except KeyboardInterrupt:
        return 130
