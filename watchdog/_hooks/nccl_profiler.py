"""Hands NCCL the core's profiler plugin, and lets the members of its communicators meet."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import torch.distributed as dist

from .. import _native as native
from .._base.folders import in_temporary_folder, is_private
from .._discovery.join import Outside, Store, World
from .._discovery.lent_store import must_be_lent
from .._session import warn_once
from .._torch import private

_VARIABLE = "NCCL_PROFILER_PLUGIN"
# This is the name of our core, which dlopen finds only because it is already loaded. A child
# process that inherits the variable therefore loads no plugin.
_LIBRARY = "libcollective_watchdog_core.so"


def switch(wanted: bool) -> None:
    theirs = _users_plugin() if wanted else None
    if theirs is not None:
        warn_once(
            "watchdog: NCCL takes one profiler plugin, and has %s, "
            "so calls that bypass torch are not watched",
            theirs,
        )
    native.profile_nccl(wanted and theirs is None)
    if wanted and theirs is None:
        os.environ[_VARIABLE] = _LIBRARY
    elif os.environ.get(_VARIABLE) == _LIBRARY:
        del os.environ[_VARIABLE]


def _users_plugin() -> str | None:
    """Describes the profiler plugin that NCCL would load without us, looking where NCCL looks."""
    if chosen := os.environ.get(_VARIABLE):
        return None if chosen == _LIBRARY else f"{_VARIABLE}={chosen!r}"
    for path in (
        os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"),
        "/etc/nccl.conf",
    ):
        with contextlib.suppress(OSError):
            lines = Path(path).read_text(errors="replace").splitlines()
            if any(line.startswith(f"{_VARIABLE}=") for line in lines):
                return f"that of {path}"
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libnccl-profiler.so")._name
    return None


def meet_on_nccl(world: int, hashed: int, name: bytes, rank: int, size: int, hosts: int) -> None:
    """Finds the other members of a raw NCCL communicator by its hash, which they all share."""
    outside = Outside(name.decode(errors="replace"), world, is_on_one_host=hosts == 1)
    store = functools.partial(_store_for, f"nccl-{hashed:x}", size, hosts)
    World(rank, size, outside).join(store)


def _store_for(key: str, size: int, hosts: int) -> Store:
    if hosts == 1:
        folder = Path(in_temporary_folder("collective-watchdog-meet"))
        folder.mkdir(mode=0o700, exist_ok=True)
        if not is_private(str(folder)):  # The store's file will hold our secret token.
            raise RuntimeError(f"{folder} is not this user's private folder")
        return dist.FileStore(str(folder / key), size)
    if not (private.GROUPS and dist.is_initialized()):
        raise RuntimeError("across hosts that is the default group's, and there is none")
    if must_be_lent(store := private.DEFAULT_STORE.get()()):
        raise RuntimeError("it is written in Python, and may not be safe to call from our thread")
    return dist.PrefixStore(key, store)
