"""Tells the extension when Python collects garbage, which no stack shows."""

import contextlib
import gc

from .. import _native as native
from .patches import Patches


def install(patches: Patches) -> None:
    # The callback is native, as one in Python could run our signal handler, and the collector would
    # drop its exception.
    gc.callbacks.append(native.note_collection)
    patches.on_undo(_remove)


def _remove() -> None:
    with contextlib.suppress(ValueError):  # The job may have cleared the list.
        gc.callbacks.remove(native.note_collection)
