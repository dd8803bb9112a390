"""Fills the cache. Of the ranks that start together, one builds and the others wait for it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from . import cache, cmake, library_file
from .errors import BuildError
from .target import AdapterTarget, Target
from .tools import Tools, find_tools

_SHOWN_LINES = 6


def build_into_cache(target: Target, *, force: bool, verbose: bool) -> str:
    """Returns the library's path. An adapter's core is built with it, unless there is one."""
    tools, path = find_tools(), cache.entry_path(target)
    log = Path(path).with_suffix(".log")
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        earlier_failure = _identity(log)
        with _locked(log.with_suffix(".lock")):
            if not force and (found := cache.find(target)):
                return found
            # Otherwise every waiting rank would repeat the failed build, one after another.
            if _identity(log) not in (None, earlier_failure):
                raise _failure(target, log)
            try:
                _build(target, tools, force=force, verbose=verbose)
            except cmake.CompileError as error:
                cache.write_atomically(str(log), error.output.encode())
                raise _failure(target, log) from None
            log.unlink(missing_ok=True)
            return path
    except OSError as error:
        raise BuildError(
            f"The native extension for {target} cannot be built into {log.parent}: {error}. "
            f"Set {cache.CACHE_VARIABLE} to a writable folder, or fill this one ahead of time "
            "with `collective-watchdog build`."
        ) from None


def _build(target: Target, tools: Tools, *, force: bool, verbose: bool) -> None:
    core_target = target.core if isinstance(target, AdapterTarget) else target
    found_core = None if force or core_target is target else cache.find(core_target)
    what = "the native extension's adapter" if found_core else "the native extension"
    _say(f"building {what} for {target} (once, about a minute)")
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="collective-watchdog-") as name:
        folder = Path(name)
        options = ["-DWATCHDOG_WARNINGS=OFF", f"-DWATCHDOG_CORE_LIBRARY={found_core or ''}"]
        cmake.configure(target, folder, tools, options, verbose=verbose)
        cmake.build(folder, tools, verbose=verbose)
        core = Path(found_core or folder / "core.so").read_bytes()
        if not found_core:
            cache.write_atomically(cache.entry_path(core_target), library_file.pack(core))
        if target is not core_target:
            adapter = library_file.pack((folder / "c10d.so").read_bytes(), core)
            cache.write_atomically(cache.entry_path(target), adapter)
    _say(f"built in {time.monotonic() - started:.0f} s")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The kernel drops the lock when its holder dies, so it cannot go stale.

    It only saves work: where a file system has no locks, the atomic rename keeps the cache sound.
    """
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                _say("waiting for another process to build the native extension")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            pass
        try:
            yield
        finally:
            # Closing is not enough if another thread has forked in the meantime.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _failure(target: Target, log: Path) -> BuildError:
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    errors = (i for i, line in enumerate(lines) if "error:" in line or "CMake Error" in line)
    first = next(errors, max(0, len(lines) - _SHOWN_LINES))
    excerpt = "".join(f"  {line[:300]}\n" for line in lines[first : first + _SHOWN_LINES])
    return BuildError(
        f"The native extension failed to build for {target}:\n{excerpt}"
        f"The whole output is in {log}. To try another compiler, set CXX."
    )


def _say(text: str) -> None:
    if sys.stderr is not None:
        sys.stderr.write(f"collective-watchdog: {text}\n")
        sys.stderr.flush()
