"""An incremental build of the extension, for those who work on it."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from . import cmake, library_file
from .cache import write_atomically
from .errors import BuildError
from .loader import NATIVE_VARIABLE
from .target import current_target
from .tools import find_tools


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m watchdog._build", description=__doc__)
    parser.add_argument("--dev", required=True, type=Path, metavar="DIR", help="where to build")
    parser.add_argument("--unity", action="store_true", help="one unit per folder, as users get")
    parser.add_argument("--configure-only", action="store_true", help="compile nothing")
    parser.add_argument(
        "-D", action="append", default=[], metavar="NAME=VALUE", help="such as CMAKE_CXX_FLAGS=-g"
    )
    arguments = parser.parse_args()
    folder = arguments.dev.absolute()
    options = [f"-D{option}" for option in (f"WATCHDOG_UNITY={int(arguments.unity)}", *arguments.D)]
    try:
        tools = find_tools()
        cmake.configure(current_target(), folder, tools, options, verbose=True)
        if not arguments.configure_only:
            cmake.build(folder, tools, verbose=True)
            built = [(folder / name).read_bytes() for name in ("c10d.so", "core.so")]
            write_atomically(str(folder / "_native.so"), library_file.pack(*built))
            print(f"{NATIVE_VARIABLE}={folder / '_native.so'}")
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
