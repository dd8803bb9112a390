"""Finds what a build needs besides torch."""

from __future__ import annotations

import importlib
import importlib.util
import os
import shlex
import shutil
import sysconfig
from typing import NamedTuple

from .errors import BuildError

_PREBUILD_HINT = (
    "For an image that must do without, run `collective-watchdog build` where it is built "
    "and keep the cache folder."
)


class Tools(NamedTuple):
    compiler: str
    cmake: str
    ninja: str
    python_include_dirs: list[str]
    pybind11_dir: str


def find_tools() -> Tools:
    return Tools(
        _compiler(),
        _program("cmake", "CMAKE_BIN_DIR"),
        _program("ninja", "BIN_DIR"),
        _python_include_dirs(),
        _pybind11_dir(),
    )


def _compiler() -> str:
    if chosen := os.environ.get("CXX", "").strip():
        if shutil.which(chosen) or shutil.which(shlex.split(chosen)[0]):  # As in "ccache g++".
            return chosen
        raise BuildError(f"CXX={chosen} is not a program. Set it to a C++20 compiler, or unset it.")
    for name in ("g++", "c++", "clang++"):
        if found := shutil.which(name):
            return found
    raise BuildError(
        "collective-watchdog compiles its native extension on first use, and there is no C++ "
        "compiler on PATH. Install g++ 11 or newer (`apt install g++`), or set CXX. "
        + _PREBUILD_HINT
    )


def _program(name: str, folder_attribute: str) -> str:
    """Prefers the PyPI package, whose program is not on PATH unless its environment is active."""
    try:
        folder = getattr(importlib.import_module(name), folder_attribute, None)
    except ImportError:
        folder = None
    found = (folder and shutil.which(name, path=folder)) or shutil.which(name)
    if not found:
        raise BuildError(f"The native extension needs {name} to build: `pip install {name}`.")
    return found


def _python_include_dirs() -> list[str]:
    folders = list(dict.fromkeys(sysconfig.get_path(name) for name in ("include", "platinclude")))
    if not os.path.isfile(os.path.join(folders[0], "Python.h")):
        raise BuildError(
            f"The native extension needs Python's headers, and {folders[0]} has no Python.h. "
            f"Install them (`apt install python{sysconfig.get_python_version()}-dev`). "
            + _PREBUILD_HINT
        )
    return [folder for folder in folders if os.path.isdir(folder)]


def _pybind11_dir() -> str:
    """For the core. Torch's copy serves too, so that a checkout runs with nothing but torch."""
    for package in ("pybind11", "torch"):
        spec = importlib.util.find_spec(package)
        folder = os.path.join(os.path.dirname(spec.origin or "") if spec else "", "include")
        if spec and os.path.isfile(os.path.join(folder, "pybind11", "pybind11.h")):
            return folder
    raise BuildError("The native extension needs pybind11 to build: `pip install pybind11`.")
