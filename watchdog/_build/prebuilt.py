"""Fills a folder with the libraries for this Python and torch, for setup.py to put in a wheel."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from . import cache
from .errors import BuildError
from .loader import built_library
from .target import CoreTarget, Target, current_target, is_torch_supported


def fill(folder: Path) -> None:
    targets: list[Target] = [current_target()] if is_torch_supported() else []
    folder.mkdir(parents=True)
    for target in (*targets, CoreTarget()):
        shutil.copyfile(built_library(target), folder / cache.prebuilt_name(target))


if __name__ == "__main__":
    try:
        fill(Path(sys.argv[1]))
    except BuildError as error:
        sys.exit(str(error))
