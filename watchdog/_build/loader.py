"""Loads the libraries. Where they are already built, this imports none of the code that builds."""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType

from . import cache
from .errors import BuildError
from .target import CoreTarget, Target, check_for_basic, current_target

NATIVE_VARIABLE = "COLLECTIVE_WATCHDOG_NATIVE"
_CORE = __name__.partition(".")[0] + "._native"
_loading = threading.Lock()  # Threads that start together must load each library once.
_has_adapter = False
_has_fallen_back = False  # The reason for the basic adapter is logged only once.


def load_core() -> ModuleType:
    """Returns the module that _native.pyi describes, without the adapter's part. Needs no torch."""
    if _CORE not in sys.modules:
        target = CoreTarget()
        path = _chosen_library(target) or built_library(target)
        with _loading:
            if _CORE not in sys.modules:
                sys.modules[_CORE] = _import_core(path)
    return sys.modules[_CORE]


def load_native() -> ModuleType:
    """Returns the module with the adapter's part too, and first builds whatever is lacking."""
    global _has_adapter
    if not _has_adapter:
        # Importing torch can call load_native() again, so this line is outside the lock.
        target = current_target()
        chosen = _chosen_library(target)
        core = load_core()
        path = chosen or built_library(target)
        with _loading:
            try:
                if not _has_adapter:
                    core.load_adapter(os.fsencode(path))
                    _has_adapter = True
            except ImportError as error:
                raise _cannot_load(error) from None
    return sys.modules[_CORE]


def load_for(adapter: str, say: Callable[[str], None]) -> str:
    """Loads what the adapter needs, and returns its name: "auto" becomes "native" or "basic"."""
    global _has_fallen_back
    failure = None
    if adapter == "native" or (adapter == "auto" and not _has_fallen_back):
        try:
            load_native()
            return "native"
        except BuildError as error:
            if adapter == "native":
                raise
            failure = error
    try:
        check_for_basic()
        load_core()
    except BuildError as error:
        raise failure or error from None
    if failure:
        _has_fallen_back = True
        reason = str(failure).partition("\n")[0].partition(". ")[0].rstrip(".:")
        say(
            f"watchdog: using the basic adapter, which sees less. {reason}. "
            "`collective-watchdog build` tries again, and says more."
        )
    return "basic"


def built_library(
    target: Target, *, force: bool = False, retries: bool = False, verbose: bool = False
) -> str:
    """Returns the path of a sound library for `target`, which is compiled if there is none."""
    if not force and (path := cache.find(target)):
        return path
    from .first_use import build_into_cache

    return build_into_cache(target, force=force, retries=retries, verbose=verbose)


def core_beside(adapter: str) -> str:
    """Returns where a development build keeps the core that belongs to its adapter."""
    return adapter.removesuffix(".so") + ".core.so"


def _chosen_library(target: Target) -> str | None:
    """Returns the adapter that COLLECTIVE_WATCHDOG_NATIVE names, or the core beside that one."""
    path = os.environ.get(NATIVE_VARIABLE, "")
    is_development = bool(path) and os.path.exists(core_beside(path))
    if isinstance(target, CoreTarget):
        path = core_beside(path) if is_development else ""
    if not path:
        return None
    try:
        fits = cache.fits(path, target, any_sources=is_development)
    except OSError as error:
        raise BuildError(f"{NATIVE_VARIABLE}={path} cannot be read: {error.strerror}.") from None
    if not fits:
        raise BuildError(
            f"{NATIVE_VARIABLE}={path} was not built for {target} from these sources. "
            "Build it again in this environment, or unset the variable."
        )
    return os.path.abspath(path)


def _import_core(path: str) -> ModuleType:
    loader = ExtensionFileLoader(_CORE, path)
    spec = ModuleSpec(_CORE, loader, origin=path)
    spec.has_location = True
    try:
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except ImportError as error:
        raise _cannot_load(error) from None
    return module


def _cannot_load(error: ImportError) -> BuildError:
    return BuildError(
        f"A native library cannot be loaded: {error}\n"
        "If it was built on another system, run `collective-watchdog build --force` here. "
        f"If its file system is mounted noexec, set {cache.CACHE_VARIABLE} to another folder."
    )
