"""Finds the CUDA and NCCL headers that torch's own headers include. No nvcc is involved."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple

from .errors import BuildError

_HEADERS = ("cuda_runtime_api.h", "cublas_v2.h", "cusparse.h", "cusolverDn.h", "nccl.h")
_WHEELS_UP_TO_CUDA_12 = ("cuda_runtime", "cublas", "cusparse", "cusolver")


class Cuda(NamedTuple):
    include_dirs: list[str]
    libraries: list[str]


def find_cuda(version: str, torch_dir: str) -> Cuda:
    """NVIDIA's wheels come first: where they exist, they are what torch was built against."""
    major = version.partition(".")[0]
    prefixes = _wheel_prefixes(major, torch_dir) + _toolkit_prefixes(version)

    def require(name: str, folders: tuple[str, ...]) -> Path:
        if found := _search(prefixes, folders, name):
            return found
        raise BuildError(
            f"This torch uses CUDA {version}, but {name} is neither in the nvidia packages beside "
            "it nor in a CUDA toolkit. Reinstall torch with its dependencies or, for a torch built "
            "from source, set CUDA_HOME and NCCL_ROOT."
        )

    include_dirs = [str(require(header, ("include",)).parent) for header in _HEADERS]
    library_dirs = ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu")
    libraries = [str(require(f"libcudart.so.{major}", library_dirs))]
    if nccl := _search(prefixes, library_dirs, "libnccl.so.2"):  # Else it is inside libtorch_cuda.
        libraries.append(str(nccl))
    return Cuda(list(dict.fromkeys(include_dirs)), libraries)


def _search(prefixes: list[Path], folders: tuple[str, ...], name: str) -> Path | None:
    paths = (prefix / folder / name for prefix in prefixes for folder in folders)
    return next((path for path in paths if os.path.isfile(path)), None)


def _wheel_prefixes(major: str, torch_dir: str) -> list[Path]:
    wheels = _WHEELS_UP_TO_CUDA_12 if int(major) <= 12 else (f"cu{major}",)
    sites = (os.path.dirname(torch_dir), *sys.path)
    return [Path(site, "nvidia", name).absolute() for site in sites for name in (*wheels, "nccl")]


def _toolkit_prefixes(version: str) -> list[Path]:
    chosen = (os.environ.get(name) for name in ("NCCL_ROOT", "CUDA_HOME", "CUDA_PATH"))
    usual = (sys.prefix, f"/usr/local/cuda-{version}", "/usr/local/cuda", "/usr")
    roots = [Path(root).absolute() for root in (*chosen, *usual) if root]
    # conda keeps the toolkit in targets/.
    return [prefix for root in roots for prefix in (root, *sorted(root.glob("targets/*-linux")))]
