"""Fills a folder with the libraries for this Python and torch, for setup.py to put in a wheel."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from . import cache
from .errors import BuildError
from .loader import built_library
from .target import current_target


def fill(folder: Path) -> None:
    adapter = current_target()
    folder.mkdir(parents=True)
    for target in (adapter, adapter.core):
        shutil.copyfile(built_library(target), folder / cache.prebuilt_name(target))


if __name__ == "__main__":
    try:
        fill(Path(sys.argv[1]))
    except BuildError as error:
        sys.exit(str(error))
