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

from . import cache
from .cmake import CompileError, compile_extension
from .errors import BuildError
from .target import Target
from .tools import Tools, find_tools

_SHOWN_LINES = 6


def build_into_cache(target: Target, root: str, path: str, *, force: bool, verbose: bool) -> None:
    tools = find_tools()
    log = Path(path).with_suffix(".log")
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        earlier_failure = _identity(log)
        with _locked(log.with_suffix(".lock")):
            if not force and cache.is_usable(path, target):
                return
            # Otherwise every waiting rank would repeat the failed build, one after another.
            if _identity(log) not in (None, earlier_failure):
                raise _failure(target, log)
            try:
                _build(target, root, path, tools, verbose)
            except CompileError as error:
                cache.write_atomically(str(log), error.output.encode())
                raise _failure(target, log) from None
            log.unlink(missing_ok=True)
    except OSError as error:
        raise BuildError(
            f"The native extension for {target} cannot be built into {log.parent}: {error}. "
            f"Set {cache.CACHE_VARIABLE} to a writable folder, or fill this one ahead of time "
            "with `collective-watchdog build`."
        ) from None


def _build(target: Target, root: str, path: str, tools: Tools, verbose: bool) -> None:
    _say(f"building the native extension for {target} (once, up to a minute)")
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="collective-watchdog-") as folder:
        library = compile_extension(target, root, Path(folder), tools, verbose=verbose)
        cache.store(path, library.read_bytes())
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
