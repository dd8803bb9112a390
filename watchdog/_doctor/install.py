"""Checks the installation on this host, without talking to any other."""

import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

from .._base.durations import DOCTOR_BUILD, DOCTOR_CHECK
from .._build import BuildError, cache, load_native
from .._build.loader import NATIVE_VARIABLE
from .._build.target import AdapterTarget, current_target, is_torch_supported
from .._build.tools import find_tools
from .._session.settings import PREFIX, is_switched_off, read_settings, unknown_variables
from .child import run_bounded
from .finding import Finding, Level


def check_install(*, may_build: bool) -> Iterator[Finding]:
    """Checks the install, and leaves torch imported so that children need not import it again."""
    yield Finding(Level.OK, f"Python {platform.python_version()} at {sys.executable}")
    yield _bounded("`import watchdog`", _import_name)
    yield from _settings()
    # With COLLECTIVE_WATCHDOG=1, importing torch would start the watchdog and a build of its own.
    os.environ.pop(PREFIX, None)
    try:
        if not is_torch_supported():
            version = sys.modules["torch"].__version__
            yield Finding(
                Level.NOTE, f"torch {version} has only the basic adapter, which sees less"
            )
            return
        target = current_target()
    except BuildError as error:
        yield Finding(Level.PROBLEM, str(error))
    except Exception as error:
        yield Finding(Level.PROBLEM, f"torch cannot be imported: {error}", "Install torch again.")
    else:
        backends = f"Gloo and NCCL (CUDA {target.cuda_version})" if target.cuda_version else "Gloo"
        yield Finding(Level.OK, f"torch {target.torch_version}, with {backends}")
        yield from _extension(target, may_build)


def _bounded(subject: str, check: Callable[[], Finding], limit: float = DOCTOR_CHECK) -> Finding:
    outcome = run_bounded(check, limit)
    return outcome.value or Finding(Level.PROBLEM, f"{subject}: {outcome.error}")


def _import_name() -> Finding:
    """Resolves `import watchdog` as a new script in the current folder would."""
    for name in ("watchdog", "collective_watchdog"):
        sys.modules.pop(name, None)
    sys.path.insert(0, os.getcwd())
    spec = importlib.util.find_spec("watchdog")
    origin = spec.origin if spec else None
    if origin and os.path.isfile(os.path.join(os.path.dirname(origin), "_alias.py")):
        return Finding(Level.OK, f"`import watchdog` gives this package ({origin})")
    return Finding(
        Level.PROBLEM,
        f"`import watchdog` gives {origin or 'nothing'}, not this package",
        "Write `import collective_watchdog as watchdog`, which always works.",
    )


def _settings() -> Iterator[Finding]:
    try:
        settings, off = read_settings(), is_switched_off()
    except ValueError as error:
        yield Finding(Level.PROBLEM, str(error))
        return
    chosen = [
        f"{name}={'(hidden)' if '://' in value else value}"  # A webhook's URL is a secret.
        for name, value in sorted(os.environ.items())
        if name.startswith(PREFIX)
    ]
    yield Finding(Level.OK, f"settings: {' '.join(chosen) or 'the defaults'}")
    for line in unknown_variables():
        yield Finding(Level.NOTE, line)
    if off:
        yield Finding(Level.NOTE, f"{PREFIX}={os.environ[PREFIX]} turns the watchdog off")
    if settings.prometheus and importlib.util.find_spec("prometheus_client") is None:
        text = f"{PREFIX}_PROMETHEUS is set, and prometheus_client is not installed"
        yield Finding(Level.PROBLEM, text, "pip install 'collective-watchdog[prometheus]'")
    advice = f"Set {PREFIX}_REPORT_DIR to a writable folder."
    check = partial(_folder, "report folder", settings.report_dir, Level.PROBLEM, advice)
    yield _bounded("report folder", check)


def _folder(subject: str, folder: str, level: Level, advice: str) -> Finding:
    """Checks that a folder is writable, or else its nearest parent if it does not exist yet."""
    existing = os.path.abspath(folder)
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        return Finding(level, f"{subject} {folder} is not writable: {error.strerror}", advice)
    return Finding(Level.OK, f"{subject} {folder} is writable")


def _extension(target: AdapterTarget, may_build: bool) -> Iterator[Finding]:
    built = bool(os.environ.get(NATIVE_VARIABLE)) or cache.find(target) is not None
    # An image with a built extension needs no compiler or writable cache, so those are notes.
    lack = Level.NOTE if built else Level.PROBLEM
    advice = "" if built else f"Set {cache.CACHE_VARIABLE} to a writable folder."
    needs = [
        _bounded("cache folder", partial(_folder, "cache folder", cache.cache_dir(), lack, advice)),
        _compiler(lack),
    ]
    yield from needs
    if any(need.level is Level.PROBLEM for need in needs):
        return
    if not built and not may_build:
        advice = "The first job builds it. `collective-watchdog build` does so ahead of time."
        yield Finding(Level.NOTE, "the extension is not built yet", advice)
        return
    if not built:
        yield Finding(Level.NOTE, "compiling the adapter for this torch, once")
    yield _bounded("the extension", _load, DOCTOR_CHECK if built else DOCTOR_BUILD)


def _compiler(lack: Level) -> Finding:
    try:
        return Finding(Level.OK, f"compiler {find_tools().compiler}")
    except BuildError as error:
        if lack is Level.PROBLEM:
            return Finding(lack, str(error))
        return Finding(lack, "no tools to build with: the build at hand serves this torch only")


def _load() -> Finding:
    return Finding(Level.OK, f"the extension loads (core: {load_native().__file__})")
