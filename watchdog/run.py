"""Runs a script with the watchdog on, without a change to its code.

torchrun --nproc-per-node 8 -m watchdog.run train.py --epochs 3
"""

from __future__ import annotations

import argparse
import os
import runpy
import sys

__all__: list[str] = []


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m watchdog.run",
        description="Runs a script with the watchdog on. COLLECTIVE_WATCHDOG_* variables set it up.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    # torch.distributed.launch puts this before the script.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    own = parser.parse_args()
    if not own.is_module and not os.path.exists(own.script):
        parser.error(f"there is no script at {own.script}")
    # From sys.argv, because argparse drops a "--" that belongs to the script.
    rest = sys.argv[sys.argv.index(own.script, 1 + own.is_module) + 1 :]
    sys.argv[:] = [
        own.script,
        *([f"--local-rank={own.local_rank}"] if own.local_rank else []),
        *rest,
    ]

    from ._build import BuildError
    from ._control import enable

    try:
        enable()
    except (BuildError, ValueError, ImportError) as error:
        sys.exit(f"watchdog.run: {error}")
    # Ranks that the script starts itself, as mp.spawn and Lightning do, never pass through here.
    os.environ.setdefault("COLLECTIVE_WATCHDOG", "1")
    if own.is_module:
        runpy.run_module(own.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(own.script))
        runpy.run_path(own.script, run_name="__main__")


if __name__ == "__main__":
    _main()
