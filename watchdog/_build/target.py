"""The torch and Python that the libraries are built for."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType

from .errors import BuildError

_OLDEST_TORCH, _NEWEST_TORCH = (2, 9), (2, 16)
_NEWEST_PYTHON = (3, 14)


class CoreTarget:
    """Everything that decides whether a core fits this process."""

    def __init__(self) -> None:
        _check_python()
        # CPython's internal structs change in patch releases.
        self.abi = _stamp("core", tuple(sys.version_info), EXTENSION_SUFFIXES[0])
        self.name = f"core-{sys.implementation.cache_tag}"

    def __str__(self) -> str:
        return f"Python {sys.version.split()[0]}"


class AdapterTarget:
    """Everything that decides whether a c10d adapter fits this process.

    Where torch is installed is no part of it, so environments and images can share a cache.
    """

    def __init__(self, torch: ModuleType) -> None:
        self.core = CoreTarget()
        _check_torch(torch)
        self.torch_version = str(torch.__version__)
        self.torch_release = _release_of(torch)
        self.torch_dir: str = torch.__path__[0]
        self.debug = bool(torch.version.debug)
        # ROCm builds say that they have NCCL, but have no CUDA version.
        self.cuda_version: str | None = (
            torch.version.cuda if torch.distributed.is_nccl_available() else None
        )
        self.abi = _stamp(
            "c10d",
            self.core.abi,
            self.torch_version,
            torch.version.git_version,
            _library_size(self.torch_dir),  # Tells apart two source builds of one commit.
            self.debug,
            self.cuda_version,
        )
        self.name = f"torch-{self.torch_version}-{sys.implementation.cache_tag}"

    def __str__(self) -> str:
        return f"torch {self.torch_version} and {self.core}"


Target = CoreTarget | AdapterTarget


def current_target() -> AdapterTarget:
    return AdapterTarget(_import_torch())


def is_torch_supported() -> bool:
    """By the native adapter."""
    return _OLDEST_TORCH <= _release_of(_import_torch()) <= _NEWEST_TORCH


def check_for_basic() -> None:
    torch = _import_torch()
    if not torch.distributed.is_available():
        raise BuildError(f"torch {torch.__version__} was built without torch.distributed.")


def _import_torch() -> ModuleType:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise BuildError(
            f"collective-watchdog needs torch {_torch_range()}, and {sys.executable} has no torch. "
            "Install the build of torch that you train with."
        ) from None
    return torch


def _stamp(library: str, *facts: object) -> str:
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return f"collective-watchdog-{library}-{digest[:32]}"


def _torch_range() -> str:
    return "{}.{} to {}.{}".format(*_OLDEST_TORCH, *_NEWEST_TORCH)


def _check_python() -> None:
    if sys.platform != "linux":
        raise BuildError(f"collective-watchdog runs on Linux only, and this is {sys.platform}.")
    cpython_with_gil = sys.implementation.name == "cpython" and "t" not in sys.abiflags
    if not cpython_with_gil or sys.version_info[:2] > _NEWEST_PYTHON:
        raise BuildError(
            f"collective-watchdog supports CPython 3.10 to 3.{_NEWEST_PYTHON[1]} with the GIL, "
            f"and this is {sys.implementation.cache_tag}{sys.abiflags}."
        )


def _release_of(torch: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def _check_torch(torch: ModuleType) -> None:
    if not _OLDEST_TORCH <= _release_of(torch) <= _NEWEST_TORCH:
        raise BuildError(
            f"The native adapter supports torch {_torch_range()}, and this is torch "
            f"{torch.__version__}. Use a supported torch, or set COLLECTIVE_WATCHDOG_ADAPTER=auto "
            "to go on with the basic adapter."
        )
    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        raise BuildError(
            f"torch {torch.__version__} was built without torch.distributed or without Gloo, "
            "and collective-watchdog needs both."
        )


def _library_size(torch_dir: str) -> int:
    try:
        return os.path.getsize(os.path.join(torch_dir, "lib", "libtorch_cpu.so"))
    except OSError:  # Some distributions keep it with the system's libraries.
        return 0
