"""Build the native extension ahead of time, and print its path.

Jobs that use the same cache folder, torch and Python then need no compiler.
"""

from __future__ import annotations

import argparse
import os

from .._build import BuildError
from .._build.loader import cached_library, import_library
from .._build.target import current_target
from .terminal import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="build even if the cache has it")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the compiler's output")


def run(arguments: argparse.Namespace) -> int:
    # In an image that sets this, importing torch would start the watchdog and a build of its own.
    os.environ.pop("COLLECTIVE_WATCHDOG", None)
    try:
        path = cached_library(current_target(), force=arguments.force, verbose=arguments.verbose)
        import_library(path)
    except BuildError as error:
        raise CommandError(str(error)) from None
    print(path)
    return 0
