"""Runs CMake. Sources and flags are in CMakeLists.txt; this only says where things are."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from .cuda import find_cuda
from .errors import BuildError
from .sources import source_root
from .target import AdapterTarget, Target
from .tools import Tools

# What these add would be missing from the cache key, and -march=native breaks a shared cache.
_FLAG_VARIABLES = ("CXXFLAGS", "LDFLAGS", "CMAKE_BUILD_TYPE", "CMAKE_TOOLCHAIN_FILE")
_MAX_JOBS = 8


class CompileError(BuildError):
    def __init__(self, output: str) -> None:
        super().__init__("CMake failed.")
        self.output = output


def configure(
    target: Target, folder: Path, tools: Tools, options: list[str], *, verbose: bool
) -> None:
    """For the core, and for an adapter's target the adapter too."""
    core = target.core if isinstance(target, AdapterTarget) else target
    settings: dict[str, object] = {
        "CMAKE_MAKE_PROGRAM": tools.ninja,
        "WATCHDOG_CORE_ABI": core.abi,
        "WATCHDOG_PYTHON_INCLUDE_DIRS": ";".join(tools.python_include_dirs),
        "WATCHDOG_PYBIND11_DIR": tools.pybind11_dir,
    }
    if isinstance(target, AdapterTarget):
        settings |= _adapter_settings(target)
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    command = [tools.cmake, "-GNinja", "--no-warn-unused-cli", "-S", source_root(), "-B", str(folder), *definitions, *options]
    _run(command, tools, verbose)


def build(folder: Path, tools: Tools, *, verbose: bool) -> None:
    """Leaves core.so and c10d.so in the folder."""
    jobs = min(len(os.sched_getaffinity(0)), _MAX_JOBS)
    _run([tools.ninja, "-C", str(folder), "-j", str(jobs)], tools, verbose)


def _adapter_settings(target: AdapterTarget) -> dict[str, object]:
    settings: dict[str, object] = {
        "WATCHDOG_ADAPTER_ABI": target.abi,
        "WATCHDOG_TORCH_DIR": target.torch_dir,
        "WATCHDOG_TORCH_RELEASE": "{}{:02}".format(*target.torch_release),
        "WATCHDOG_TORCH_DEBUG": int(target.debug),
        "WATCHDOG_NCCL": int(target.cuda_version is not None),
    }
    if target.cuda_version is not None:
        cuda = find_cuda(target.cuda_version, target.torch_dir)
        settings["WATCHDOG_CUDA_INCLUDE_DIRS"] = ";".join(cuda.include_dirs)
        settings["WATCHDOG_CUDA_LIBRARIES"] = ";".join(cuda.libraries)
    return settings


def _run(command: list[str], tools: Tools, verbose: bool) -> None:
    # What the job preloads is meant for the job, not for the compiler.
    dropped = ("LD_PRELOAD", *_FLAG_VARIABLES)
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment["CXX"] = tools.compiler
    lines = []
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line)
                if verbose:
                    sys.stderr.write(line)
        except BaseException:
            process.terminate()
            raise
    if process.returncode != 0:
        raise CompileError("".join(lines))
