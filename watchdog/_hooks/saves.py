"""Follows the progress of torch.save, and refuses saves after an NCCL abort."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from .. import _native as native
from .._inspect.savers import SAVERS, TENSOR_SUFFIXES, WRITERS
from .._session import session
from .._session.errors import refuse_in_quarantine
from .._torch import private
from . import files
from .patches import Patches


def install(patches: Patches) -> None:
    if private.SAVES:
        patches.wrap(*private.BEGIN_SAVE, _begin_save)
        patches.wrap(*private.WRITE_RECORD, _write_record)
    _watch_files()
    for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream):
        patches.replace(owner, "synchronize", _check_after_wait)
    for owner in (torch.cuda.Event, torch.cuda.Stream):
        patches.replace(owner, "query", _check_after_wait)


@functools.cache
def _watch_files() -> None:
    native.watch_files([*TENSOR_SUFFIXES, ".pickle", ".pkl"])


def _check_after_wait(original: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a background thread that waits for the GPU raise during a quarantine, because its
    non-blocking copy may have delivered garbage. The main thread already has the error."""

    @functools.wraps(original)
    def wait(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        if (
            not torch.compiler.is_compiling()
            and native.is_in_quarantine()
            and threading.current_thread() is not threading.main_thread()
        ):
            refuse_in_quarantine("read from the GPU")
        return result

    return wait


def _begin_save(original: Callable[..., Any], file: object, /) -> Any:
    # guard() installs this refusal too, but its thread may still be waiting for the GIL.
    files.refuse_save(file)
    native.note_save_progress()
    return original(file)


def _write_record(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        return original(*arguments, **keywords)
    finally:
        native.note_save_progress()


@functools.cache
def guard() -> None:
    """Makes saves raise during a quarantine. This is never undone, because a quarantine outlives
    disable()."""
    sys.addaudithook(files.audit)
    session.after_error = files.withdraw_unfinished_checkpoints
    checks: dict[str, Callable[..., None]] = dict.fromkeys((*WRITERS, *SAVERS), files.refuse_save)
    checks["h5py._hl.files:make_fid"] = _check_hdf5
    for path, check in checks.items():
        module, _, names = path.partition(":")
        wrapt.register_post_import_hook(functools.partial(_check_first, check, names), module)
    pid = os.getpid()

    def refuse_hand_over(*_: object) -> None:
        # A DataLoader's worker that is forked after the abort must still share its batches.
        if os.getpid() == pid:
            refuse_in_quarantine("hand a tensor on")

    def refuse_pinned(tensor: torch.Tensor, *_: object) -> None:
        # Only pinned memory can be the target of a copy that was queued before the abort.
        if os.getpid() == pid and tensor.is_pinned():
            refuse_hand_over()

    # Tensors may not be shared either, because another process would save them.
    for owner, name in private.SHARE_STORAGE if private.SHARING else ():
        _check_first(refuse_hand_over, name, owner)
    _check_first(refuse_pinned, "numpy", torch.Tensor)


def _check_hdf5(name: object, mode: str, *_: object) -> None:
    """Checks h5py's files by hand, because HDF5 opens them natively, unseen by an audit hook."""
    files.audit("open", (name, mode, os.O_RDONLY if mode == "r" else os.O_RDWR))


def _check_first(check: Callable[..., None], dotted_name: str, root: object) -> None:
    """Wraps a function of `root`, so that after an NCCL abort `check` may refuse its arguments."""
    *owners, name = dotted_name.split(".")
    with contextlib.suppress(AttributeError):  # Some releases of a library lack the function.
        owner = functools.reduce(getattr, owners, root)
        original = inspect.getattr_static(owner, name)
        original = original if inspect.isfunction(original) else getattr(owner, name)

        @functools.wraps(original)
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            if native.is_in_quarantine():
                check(*arguments, *keywords.values())
            return original(*arguments, **keywords)

        setattr(owner, name, guarded)
