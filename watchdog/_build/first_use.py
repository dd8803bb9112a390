"""Fills the cache. Of the ranks that start together, one builds and the others wait for it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from . import cache, cmake
from .errors import BuildError
from .target import AdapterTarget, Target
from .tools import find_tools

_SHOWN_LINES = 6
# These failures may not recur, so a build is tried again once their log is older than the seconds
# below. The ranks that started together still share the one failure.
_PASSING_TROUBLE = re.compile("Killed|Terminated|interrupted|No space left|quota|allocate memory")
_PASSING_TROUBLE_SECONDS = 60


def build_into_cache(target: Target, *, force: bool, retries: bool, verbose: bool) -> str:
    """Returns the library's path. Without `retries`, a build that failed before fails at once."""
    find_tools()  # A missing tool is a clearer error than a failed build.
    path = cache.entry_path(target)
    log = Path(path).with_suffix(".log")
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with _locked(log.with_suffix(".lock")):
            if not force and (found := cache.find(target)):
                return found
            if not retries and _has_failed_before(log):
                raise _failure(target, log)
            try:
                _build(target, verbose)
            except cmake.CompileError as error:
                cache.write_atomically(str(log), (_heading() + error.output).encode())
                raise _failure(target, log) from None
            log.unlink(missing_ok=True)
            return path
    except OSError as error:
        raise BuildError(
            f"{_subject(target).capitalize()} for {target} cannot be built into {log.parent}: "
            f"{error}. Set {cache.CACHE_VARIABLE} to a writable folder, or fill this one ahead of "
            "time with `collective-watchdog build`."
        ) from None


def _build(target: Target, verbose: bool) -> None:
    _say(f"compiling {_subject(target)} for {target}, once")
    started = time.monotonic()
    library = cmake.compile_library(target, verbose=verbose)
    cache.store(cache.entry_path(target), library, target)
    _say(f"compiled in {time.monotonic() - started:.0f} s")


def _subject(target: Target) -> str:
    return "the adapter" if isinstance(target, AdapterTarget) else "the core"


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Locks the file, so that one process builds. The kernel drops a dead holder's lock.

    The lock only saves work: where a file system has no locks, an atomic rename protects the cache.
    """
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                _say("waiting for another process that is compiling")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            pass
        try:
            yield
        finally:
            # We unlock by hand, because a child forked meanwhile would keep the lock alive.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


def _heading() -> str:
    """Returns a failure log's first line. A failed build is retried if this line changes."""
    compiler = find_tools().compiler
    program = shutil.which(compiler) or shutil.which(shlex.split(compiler)[0]) or ""
    return f"Compiler: {compiler} ({os.path.getsize(program)} bytes)\n"


def _has_failed_before(log: Path) -> bool:
    try:
        text, age = log.read_text(errors="replace"), time.time() - log.stat().st_mtime
    except FileNotFoundError:
        return False
    may_have_passed = age > _PASSING_TROUBLE_SECONDS and _PASSING_TROUBLE.search(text)
    return text.startswith(_heading()) and not may_have_passed


def _failure(target: Target, log: Path) -> BuildError:
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    errors = (i for i, line in enumerate(lines) if "error:" in line or "CMake Error" in line)
    first = next(errors, max(0, len(lines) - _SHOWN_LINES))
    excerpt = "".join(f"  {line[:300]}\n" for line in lines[first : first + _SHOWN_LINES])
    return BuildError(
        f"{_subject(target).capitalize()} failed to build for {target}:\n{excerpt}"
        f"The whole output is in {log}. Jobs do not repeat this build. To try again, run "
        "`collective-watchdog build`, or set CXX to another compiler."
    )


def _say(text: str) -> None:
    if sys.stderr is not None:
        sys.stderr.write(f"collective-watchdog: {text}\n")
        sys.stderr.flush()
