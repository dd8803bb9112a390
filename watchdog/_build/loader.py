"""Loads the extension. With a warm cache this imports none of the code that builds it."""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType

from . import cache
from .errors import BuildError
from .sources import source_root
from .target import Target, current_target

NATIVE_VARIABLE = "COLLECTIVE_WATCHDOG_NATIVE"
_MODULE_NAME = __name__.partition(".")[0] + "._native"
_loading = threading.Lock()


def load_native() -> ModuleType:
    """Returns the extension module, and builds it first if the cache lacks it."""
    if _MODULE_NAME not in sys.modules:
        target = current_target()  # Outside the lock: importing torch can call this function.
        path = _chosen_library(target) or cached_library(target)
        with _loading:
            if _MODULE_NAME not in sys.modules:
                sys.modules[_MODULE_NAME] = import_library(path)
    return sys.modules[_MODULE_NAME]


def cached_library(target: Target, *, force: bool = False, verbose: bool = False) -> str:
    """The path of a sound build for `target`."""
    root = source_root()
    path = cache.entry_path(target, root)
    if force or not cache.is_usable(path, target):
        from .first_use import build_into_cache

        build_into_cache(target, root, path, force=force, verbose=verbose)
    return path


def import_library(path: str) -> ModuleType:
    loader = ExtensionFileLoader(_MODULE_NAME, path)
    spec = ModuleSpec(_MODULE_NAME, loader, origin=path)
    spec.has_location = True
    try:
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except ImportError as error:
        raise BuildError(
            f"The native extension cannot be loaded: {error}\n"
            "If it was built on another system, run `collective-watchdog build --force` here. "
            f"If its file system is mounted noexec, set {cache.CACHE_VARIABLE} to another folder."
        ) from None
    return module


def _chosen_library(target: Target) -> str | None:
    path = os.environ.get(NATIVE_VARIABLE)
    if not path:
        return None
    try:
        with open(path, "rb") as file:
            fits = target.abi.encode() in file.read()
    except OSError as error:
        raise BuildError(f"{NATIVE_VARIABLE}={path} cannot be read: {error.strerror}.") from None
    if not fits:
        raise BuildError(
            f"{NATIVE_VARIABLE}={path} was not built for {target}. "
            "Build it again in this environment, or unset the variable."
        )
    return os.path.abspath(path)
