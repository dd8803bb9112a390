"""Loads the libraries. With a warm cache this imports none of the code that builds them."""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType

from . import cache, library_file
from .errors import BuildError
from .target import CoreTarget, Target, check_for_basic, current_target

NATIVE_VARIABLE = "COLLECTIVE_WATCHDOG_NATIVE"
_CORE = __name__.partition(".")[0] + "._native"
_ADAPTER = __name__.partition(".")[0] + "._c10d"
_CLOSE_ON_EXEC = 1
_loading = threading.Lock()  # So that each library is imported once.
_has_fallen_back = False  # A build that has failed is not tried again at each enable().


def load_core() -> ModuleType:
    """Returns the module that _native.pyi describes, without the adapter's part. Needs no torch."""
    if _CORE not in sys.modules:
        chosen = _chosen_library(CoreTarget())
        _load_core(None if chosen else built_library(CoreTarget()), chosen or "")
    return sys.modules[_CORE]


def load_native() -> ModuleType:
    """Returns that module whole. It first builds whichever library is lacking."""
    if _ADAPTER not in sys.modules:
        target = current_target()  # Outside the lock: importing torch can call this function.
        load_adapter(_chosen_library(target) or built_library(target))
    return sys.modules[_CORE]


def load_for(adapter: str, say: Callable[[str], None]) -> tuple[ModuleType, str]:
    """Returns that module, and which adapter it is to be: "auto" becomes one of the other two."""
    global _has_fallen_back
    if adapter == "basic" or (adapter == "auto" and _has_fallen_back):
        check_for_basic()
        return load_core(), "basic"
    try:
        return load_native(), "native"
    except BuildError as error:
        if adapter == "native":
            raise
        try:
            check_for_basic()
            core = load_core()
        except BuildError:
            raise error from None
        _has_fallen_back = True
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".:")
        say(
            f"watchdog: using the basic adapter, which sees less. {reason}. "
            "`collective-watchdog build` says more."
        )
        return core, "basic"


def load_adapter(path: str) -> None:
    _load_core(None if os.environ.get(NATIVE_VARIABLE) else cache.find(CoreTarget()), path)
    core = sys.modules[_CORE]
    with _loading:
        if _ADAPTER not in sys.modules:
            adapter = _import(_ADAPTER, path)
            vars(core).update({name: it for name, it in vars(adapter).items() if name[0] != "_"})
            sys.modules[_ADAPTER] = adapter


def built_library(target: Target, *, force: bool = False, verbose: bool = False) -> str:
    """The path of a sound build for `target`."""
    if not force and (path := cache.find(target)):
        return path
    from .first_use import build_into_cache

    return build_into_cache(target, force=force, verbose=verbose)


def _load_core(path: str | None, adapter: str) -> None:
    """From its own file, or else from the copy that the adapter's file carries."""
    with _loading:
        if _CORE not in sys.modules:
            sys.modules[_CORE] = _import(_CORE, path or _unpack_core(adapter))


def _import(name: str, path: str) -> ModuleType:
    loader = ExtensionFileLoader(name, path)
    spec = ModuleSpec(name, loader, origin=path)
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
            fits = library_file.fits(file.read(), target)
    except OSError as error:
        raise BuildError(f"{NATIVE_VARIABLE}={path} cannot be read: {error.strerror}.") from None
    if not fits:
        raise BuildError(
            f"{NATIVE_VARIABLE}={path} was not built for {target}. "
            "Build it again in this environment, or unset the variable."
        )
    return os.path.abspath(path)


def _unpack_core(adapter: str) -> str:
    """Into memory, since no folder need be writable. It stays open, or its path would be reused."""
    import ctypes  # The Pythons of conda and uv have no os.memfd_create.

    descriptor = ctypes.CDLL(None).memfd_create(b"collective-watchdog-core", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise BuildError(f"The core in {adapter} cannot be loaded: memfd_create is refused here.")
    with open(adapter, "rb") as packed, open(descriptor, "wb", closefd=False) as unpacked:
        unpacked.write(library_file.core_in(packed.read()))
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"  # To gdb, `self` would be gdb.
