"""Runs CMake. Sources and flags are in CMakeLists.txt; this only says where things are."""

from __future__ import annotations

import os
import re
import select
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from .cuda import find_cuda
from .errors import BuildError
from .sources import source_root
from .target import AdapterTarget, Target, loaded_library
from .tools import find_tools, pybind11_dir, python_include_dirs

# These variables are hidden from the build. The cache key does not cover their flags, and
# -march=native would break a cache that hosts share.
_FLAG_VARIABLES = ("CXXFLAGS", "LDFLAGS", "CMAKE_BUILD_TYPE", "CMAKE_TOOLCHAIN_FILE")
_MAX_JOBS = 8
_ERASE_LINE = b"\r\x1b[K"
_REDRAW_MILLISECONDS = 500


class CompileError(BuildError):
    def __init__(self, output: str) -> None:
        super().__init__("The build failed.")
        self.output = output


def compile_library(target: Target, *, verbose: bool) -> bytes:
    try:
        return _compile(target, [], verbose)
    except CompileError as error:
        # A pre-release of torch may lack part of its nccl2 backend, so we build without that.
        if not re.search("nccl2.*error:|error:.*nccl2", error.output):
            raise
        return _compile(target, ["CMAKE_CXX_FLAGS=-DWATCHDOG_WITHOUT_NCCL2"], verbose)


def _compile(target: Target, options: list[str], verbose: bool) -> bytes:
    with tempfile.TemporaryDirectory(prefix="collective-watchdog-") as name:
        folder = Path(name)
        configure([target], folder, ["WATCHDOG_WARNINGS=OFF", *options], verbose=verbose)
        build(folder, verbose=verbose)
        return (folder / target.file_name).read_bytes()


def configure(
    targets: Sequence[Target], folder: Path, options: list[str], *, verbose: bool
) -> None:
    settings: dict[str, object] = {"CMAKE_MAKE_PROGRAM": find_tools().ninja}
    for target in targets:
        settings |= (
            _adapter_settings(target) if isinstance(target, AdapterTarget) else _core_settings()
        )
    options = [*(f"{name}={value}" for name, value in settings.items()), *options]
    command = [
        find_tools().cmake,
        "-GNinja",
        "--no-warn-unused-cli",
        "-S",
        source_root(),
        "-B",
        str(folder),
    ]
    _run([*command, *(f"-D{option}" for option in options)], verbose)


def build(folder: Path, *, verbose: bool) -> None:
    jobs = min(len(os.sched_getaffinity(0)), _MAX_JOBS)
    _run([find_tools().ninja, "-C", str(folder), "-j", str(jobs)], verbose)


def _core_settings() -> dict[str, object]:
    return {
        "WATCHDOG_PYTHON_INCLUDE_DIRS": ";".join(python_include_dirs()),
        "WATCHDOG_PYBIND11_DIR": pybind11_dir(),
    }


def _adapter_settings(target: AdapterTarget) -> dict[str, object]:
    """Takes torch's libraries from this process, and its headers from beside them.

    torch.utils.cpp_extension knows the same, but importing it would initialise CUDA in the job.
    """
    names = ["c10", "torch_cpu", "torch_python"]
    names += ["c10_cuda", "torch_cuda"] if target.cuda_version else []
    libraries = list(filter(None, map(loaded_library, names)))
    # A wheel keeps its headers in the package, and conda keeps them in the prefix.
    prefixes = [target.torch_dir, *(Path(library).parents[1] for library in libraries[:1])]
    include_dirs = [f"{prefix}/include" for prefix in prefixes]
    if target.cuda_version:
        cuda = find_cuda(target.cuda_version, target.torch_dir)
        include_dirs += cuda.include_dirs
        libraries += cuda.libraries
    return {
        "WATCHDOG_TORCH_INCLUDE_DIRS": ";".join(dict.fromkeys(include_dirs)),
        "WATCHDOG_TORCH_LIBRARIES": ";".join(libraries),
        "WATCHDOG_TORCH_DEBUG": int(target.debug),
        "WATCHDOG_NCCL": int(target.cuda_version is not None),
    }


def _run(command: list[str], verbose: bool) -> None:
    # What the job preloads is meant for the job, not for the compiler.
    dropped = ("LD_PRELOAD", "NINJA_STATUS", *_FLAG_VARIABLES)
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    with subprocess.Popen(
        command,
        env=environment | {"CXX": find_tools().compiler},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            assert process.stdout is not None
            output = _follow(process.stdout.fileno(), verbose)
        except BaseException:
            process.terminate()
            raise
    if process.returncode != 0:
        raise CompileError(output.decode(errors="replace"))


def _follow(pipe: int, verbose: bool) -> bytes:
    """Reads the output to its end. A terminal meanwhile shows the seconds and Ninja's steps."""
    shows_progress = not verbose and os.isatty(2)
    output, started, poller = b"", time.monotonic(), select.poll()
    poller.register(pipe)
    while True:
        if shows_progress:
            steps = re.findall(rb"^\[(\d+)/(\d+)\] [BL]", output, re.MULTILINE)
            done = b", %b of %b steps done" % steps[-1] if steps else b""
            os.write(2, b"%b%d s%b" % (_ERASE_LINE, time.monotonic() - started, done))
        if not poller.poll(_REDRAW_MILLISECONDS):
            continue
        if not (more := os.read(pipe, 1 << 16)):
            break
        output += more
        if verbose:
            os.write(2, more)
    if shows_progress:
        os.write(2, _ERASE_LINE)
    return output
