"""Compile the adapter for this torch ahead of time, and print its path.

Jobs that use the same cache folder and torch then need no compiler. This also repeats a build that
has failed before, which jobs do not.
"""

import argparse
import os
import sys

from .._build import BuildError, load_core, load_native
from .._build.loader import NATIVE_VARIABLE, built_library
from .._build.target import CoreTarget, current_target, is_torch_supported
from .._outputs.terminal import CommandError, complain
from .._session.settings import adapter_from_variable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="build even if the cache has it")
    parser.add_argument("--core", action="store_true", help="only the core, which needs no torch")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the compiler's output")


def run(arguments: argparse.Namespace) -> int:
    # With this variable set, importing torch would start the watchdog and a build of its own.
    os.environ.pop("COLLECTIVE_WATCHDOG", None)
    os.environ.pop(NATIVE_VARIABLE, None)  # The check below must load this build.
    try:
        only_core = arguments.core or adapter_from_variable() == "basic"
        if not only_core and not is_torch_supported():
            complain(
                f"torch {sys.modules['torch'].__version__} has no native adapter, so only the core "
                "is built. Jobs will use the basic adapter."
            )
            only_core = True
        options = {"force": arguments.force, "retries": True, "verbose": arguments.verbose}
        path = built_library(CoreTarget(), **options)
        if not only_core:
            path = built_library(current_target(), **options)
        load_core() if only_core else load_native()
    except (BuildError, ValueError) as error:
        raise CommandError(str(error)) from None
    print(path)
    return 0
