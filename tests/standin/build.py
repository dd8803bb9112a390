"""Build the GPU stand-in against the CUDA headers that came with this Python's torch."""

from __future__ import annotations

import argparse
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = "libcuda.so.1"
# Torch also opens NVML by name. It must not find the real one on a machine that has GPUs.
ALIASES = ("libnvidia-ml.so.1",)


def include_folder(package_folder: str, header: str) -> Path:
    for entry in sys.path:
        folder = Path(entry, package_folder)
        if (folder / header).exists():
            return folder
    sys.exit(
        f"{sys.executable} has no {package_folder}/{header}. "
        "The stand-in needs a Python with a CUDA 13 build of torch, and its triton."
    )


def compile_flags() -> list[str]:
    cuda = include_folder("nvidia/cu13/include", "cuda_runtime_api.h")
    nccl = include_folder("nvidia/nccl/include", "nccl.h")
    flags = ["-std=c++20", "-Wall", "-Wextra", "-isystem", str(cuda), "-isystem", str(nccl)]
    crt_header = "crt/host_defines.h"
    if not (cuda / crt_header).exists():
        # Searched last, so that only crt/ is taken from triton's copy of another CUDA version.
        flags += ["-idirafter", str(include_folder("triton/backends/nvidia/include", crt_header))]
    return flags


def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(HERE.iterdir()):
        if path.suffix in (".cpp", ".h", ".map") or path.name == "build.py":
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def compile_library(target: Path) -> None:
    # One translation unit: most of the time goes into parsing the same headers.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(HERE.glob("*.cpp")))
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, *compile_flags(), "-iquote", str(HERE)]
    command += ["-Og", "-g1", "-fwrapv", "-fPIC", "-shared", "-pthread"]
    command += [f"-Wl,-soname,{LIBRARY}", f"-Wl,--version-script={HERE / 'exports.map'}"]
    command += ["-Wl,--no-undefined", "-x", "c++", "-", "-o", str(target)]
    try:
        subprocess.run(command, input=unit, text=True, check=True)
    except FileNotFoundError:
        sys.exit(f"The compiler {compiler[0]!r} was not found. Install g++, or set CXX.")
    except subprocess.CalledProcessError:
        sys.exit("The stand-in did not compile.")


def build(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    library, stamp, digest = out / LIBRARY, out / "sources.sha256", source_digest()
    if not (library.exists() and stamp.exists() and stamp.read_text() == digest):
        # Renamed into place, because running processes may have the old library mapped.
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            compile_library(Path(scratch, LIBRARY))
            Path(scratch, LIBRARY).replace(library)
        stamp.write_text(digest)
    for alias in ALIASES:
        if not (out / alias).is_symlink():
            (out / alias).symlink_to(LIBRARY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("out", nargs="?", type=Path, help=f"the folder for {LIBRARY}")
    task.add_argument("--print-flags", action="store_true", help="print the compile flags")
    arguments = parser.parse_args()
    if arguments.print_flags:
        print(shlex.join(compile_flags()))
    else:
        build(arguments.out)


if __name__ == "__main__":
    main()
