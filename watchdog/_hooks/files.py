"""Protects files during a quarantine, when an NCCL abort may have left garbage in tensors.

A job may append to any file and make new ones, such as logs. It may not overwrite an older file,
start a file of tensors, or remove a checkpoint to make room for one that is going to be refused.
"""

import contextlib
import io
import os
import re
import stat
import traceback
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from .. import _native as native
from .._inspect.known_code import code_of
from .._inspect.savers import DATA_SUFFIXES, TENSOR_SUFFIXES
from .._session.errors import refuse_in_quarantine
from .._torch import private

_NOT_DATA = ("/dev/", "/proc/", "/sys/")
_new_files: set[str] = set()  # The job has made these files since the NCCL abort.
_new_folders: set[str] = set()
_withdrawn_folders: set[str] = set()
# The files of torch.save, pickle, numpy and HDF5 begin with these bytes.
_CHECKPOINT_HEADS = (b"PK\3\4", b"\x80", b"\x93NUMPY", b"\x89HDF")
# A checkpoint's index and settings have these suffixes.
_COMPANION_SUFFIXES = (".json", ".yaml", ".yml")


def prepare_quarantine() -> None:
    """Forgets the files made after an earlier NCCL abort, which may hold good data by now."""
    if not native.is_in_quarantine():
        _new_files.clear()
        _new_folders.clear()


def refuse_save(*arguments: object) -> None:
    """Raises if an NCCL abort may have spoiled tensors. The arguments name the save's files."""
    if not native.is_in_quarantine():
        return
    for each in arguments:
        target = each.name if isinstance(each, io.BufferedWriter) else each
        if isinstance(target, str | PurePath):
            with contextlib.suppress(ValueError):  # A string with a NUL in it is no path.
                _withdraw(_resolve(target))
    refuse_in_quarantine("save")


def withdraw_unfinished_checkpoints() -> None:
    """Removes the checkpoint files that the job has begun during a quarantine. Each HangError calls
    this, because a refused GPU read, unlike a refused save, does not name the files."""
    if not (_new_files or _new_folders) or not native.is_in_quarantine():
        return
    files = list(_new_files)
    for path in files:
        if _has_suffix(path, DATA_SUFFIXES):
            _withdraw(path)
    for folder in _new_folders.union(map(os.path.dirname, files)):
        with contextlib.suppress(OSError):
            _withdraw_from_series(folder)


def _withdraw_from_series(folder: str) -> None:
    """Removes a folder whose files are all new, and are only a part of an earlier checkpoint's set
    of file names."""
    names = set(os.listdir(folder))
    paths = {os.path.join(folder, name) for name in names if ".log" not in name}
    if len(paths) < len(names) or not paths <= _new_files:
        return
    if names < _names_in_earlier_checkpoint(folder):
        for path in paths:
            os.remove(path)
        os.rmdir(folder)
        _withdrawn_folders.add(folder)


def _names_in_earlier_checkpoint(folder: str) -> set[str]:
    """Lists a folder such as `step_100` beside `step_200`, if that holds a checkpoint."""
    parent, name = os.path.split(folder)
    series = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", name))))
    for other in filter(series.fullmatch, os.listdir(parent)):
        if other != name and _has_checkpoint(sibling := os.path.join(parent, other)):
            return set(os.listdir(sibling))
    return set()


def _has_checkpoint(folder: str) -> bool:
    try:
        paths = [os.path.join(folder, name) for name in os.listdir(folder)]
    except OSError:
        return False
    return any(_holds_older_data(each) and _is_checkpoint(each) for each in paths)


def _withdraw(path: str) -> None:
    """Removes the empty file and folders that the job has made for a save that is refused. The
    next run would take them for the newest checkpoint."""
    with contextlib.suppress(OSError):
        if path in _new_files and os.path.getsize(path) == 0:
            os.remove(path)
    for folder in (path, *map(str, PurePath(path).parents)):
        with contextlib.suppress(OSError):
            if folder in _new_folders:
                os.rmdir(folder)
                _withdrawn_folders.add(folder)


def audit(event: str, arguments: tuple[Any, ...]) -> None:
    if (
        (check := _CHECKS.get(event)) is not None
        and native.is_in_quarantine()
        and not _is_publishing()
    ):
        check(*arguments)


def _is_publishing() -> bool:
    """Returns whether this thread writes the metadata of a distributed checkpoint. All ranks have
    then written good data over the older one, so a refusal would leave neither."""
    code = code_of(private.PUBLISH_CHECKPOINT)
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def _open(file: Any, _mode: object, flags: int) -> None:
    if isinstance(file, int) or flags & os.O_ACCMODE == os.O_RDONLY:
        return
    path, appends = _resolve(file), flags & os.O_APPEND
    if _has_suffix(path, TENSOR_SUFFIXES) and not appends:
        _withdraw(path)
        _refuse("write", path)
    if (folder := os.path.dirname(path)) in _withdrawn_folders:
        # We removed this folder, but the job needs it for something else, such as a log.
        os.makedirs(folder, exist_ok=True)
    if appends:
        return
    if not os.path.exists(path):
        _new_files.add(path)
    elif not flags & os.O_EXCL:
        _overwrite(path)


def _mkdir(folder: Any, _mode: int, parent: int) -> None:
    if not os.path.exists(path := _resolve(folder, parent)):
        _new_folders.add(path)


def _truncate(file: Any, _length: int) -> None:
    if not isinstance(file, int):
        _overwrite(_resolve(file))


def _rename(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    old, new = _resolve(source, source_folder), _resolve(target, target_folder)
    _overwrite(new)
    _keep_checkpoints(old, "move")
    if old in _new_files:
        if _has_suffix(new, TENSOR_SUFFIXES):
            _refuse("write", new)
        _new_files.add(new)


def _remove(file: Any, folder: int | None = None) -> None:
    _keep_checkpoints(_resolve(file, folder), "remove")


def _overwrite(path: str) -> None:
    if _holds_older_data(path):
        _refuse("overwrite", path)


def _keep_checkpoints(path: str, verb: str) -> None:
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    for each in inside if os.path.isdir(path) else [path]:
        if _holds_older_data(each) and _is_checkpoint(each):
            _refuse(verb, path)
    if _is_companion(path):
        _refuse(verb, path)


def _is_companion(path: str) -> bool:
    """Returns true for a checkpoint's index, or an empty mark that says it is complete. A job that
    removes these first, and is then refused the rest, could not resume."""
    folder, name = os.path.split(path)
    try:
        is_mark = os.path.getsize(path) == 0 and ".lock" not in name and ".log" not in name
        # The working folder and sticky ones, such as /tmp, hold much besides checkpoints.
        is_shared = folder == os.getcwd() or os.stat(folder).st_mode & stat.S_ISVTX
    except OSError:
        return False
    is_older = os.path.isfile(path) and path not in _new_files
    fits = is_mark or name.endswith(_COMPANION_SUFFIXES)
    return is_older and fits and not is_shared and _has_checkpoint(folder)


def _is_checkpoint(path: str) -> bool:
    if _has_suffix(path, TENSOR_SUFFIXES | DATA_SUFFIXES):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(8).startswith(_CHECKPOINT_HEADS)
    except OSError:
        return False


def _holds_older_data(path: str) -> bool:
    try:
        file = os.stat(path)
    except (OSError, ValueError):
        return False
    is_data = stat.S_ISREG(file.st_mode) and file.st_size > 0 and not path.startswith(_NOT_DATA)
    is_kept_in_memory = path.startswith("/dev/shm/") and _has_suffix(path, TENSOR_SUFFIXES)
    return (is_data or is_kept_in_memory) and path not in _new_files


def _has_suffix(path: str, suffixes: frozenset[str]) -> bool:
    """Returns true for `last.pt` and its draft `last.pt.tmp`, but not for its log or its lock."""
    own = PurePath("x" + os.path.basename(path)).suffixes
    return not suffixes.isdisjoint(own) and own[-1] not in (".json", ".lock", ".log", ".txt")


def _resolve(file: Any, folder: int | None = None) -> str:
    base = "" if folder is None or folder < 0 else f"/proc/self/fd/{folder}"
    return os.path.realpath(os.path.join(base, os.fsdecode(file)))


def _refuse(verb: str, path: str) -> None:
    # The error is also an OSError, which code that writes optional files, such as .pyc, expects.
    refuse_in_quarantine(f"{verb} {path}", PermissionError)


_CHECKS: dict[str, Callable[..., None]] = {
    "open": _open,
    "os.mkdir": _mkdir,
    "os.remove": _remove,
    "os.rename": _rename,
    "os.truncate": _truncate,
    "shutil.rmtree": _remove,
}
