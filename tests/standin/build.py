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
FRONT = "libnccl_front.so"  # Sends NCCL's calls through the real libnccl, and is also NVML.
NVML = "libnvidia-ml.so.1"
NCCL_VARIABLES = {
    "NCCL_TOPO_FILE": HERE / "real_nccl" / "topology.xml",
    # Ranks connect through loopback and shared memory, which need no kernel.
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": 1,
    "NCCL_P2P_DISABLE": 1,
    "NCCL_NVLS_ENABLE": 0,
    "NCCL_CUMEM_HOST_ENABLE": 0,
    "NCCL_RAS_ENABLE": 0,  # It listens on a fixed port.
    "NCCL_MAX_CTAS": 1,  # Each channel takes time to connect.
    "NCCL_BUFFSIZE": 1 << 16,  # No data passes through these buffers, which fill /dev/shm.
    "FAKE_GRAPH_HOLDS_COMM": 1,  # As NCCL would, if it saw the captured calls.
}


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
    for path in sorted(HERE.rglob("*")):
        if path.suffix in (".cpp", ".h", ".map") or path.name == "build.py":
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def compile_library(sources: Path, target: Path, *libraries: Path) -> None:
    # One translation unit: most of the time goes into parsing the same headers.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(sources.glob("*.cpp")))
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, *compile_flags(), "-iquote", str(sources)]
    command += ["-Og", "-g1", "-fwrapv", "-fPIC", "-shared", "-pthread"]
    command += [f"-Wl,-soname,{target.name}", f"-Wl,--version-script={HERE / 'exports.map'}"]
    # Both libraries define NCCL's functions, and each must call its own.
    command += ["-Wl,-Bsymbolic", "-Wl,--no-undefined", "-x", "c++", "-", "-x", "none"]
    command += [*map(str, libraries), "-ldl", "-o", str(target)]
    try:
        subprocess.run(command, input=unit, text=True, check=True)
    except FileNotFoundError:
        sys.exit(f"The compiler {compiler[0]!r} was not found. Install g++, or set CXX.")
    except subprocess.CalledProcessError:
        sys.exit("The stand-in did not compile.")


def build(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    stamp, digest = out / "sources.sha256", source_digest()
    built = all((out / name).exists() for name in (LIBRARY, FRONT, NVML, stamp.name))
    if not (built and stamp.read_text() == digest):
        # Renamed into place, because running processes may have the old libraries mapped.
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            compile_library(HERE, Path(scratch, LIBRARY))
            compile_library(HERE / "real_nccl", Path(scratch, FRONT), Path(scratch, LIBRARY))
            Path(scratch, NVML).symlink_to(FRONT)
            for name in (LIBRARY, FRONT, NVML):
                Path(scratch, name).replace(out / name)
        stamp.write_text(digest)
    variables = {"LD_PRELOAD": f"{out / FRONT}:{out / LIBRARY}", "LD_LIBRARY_PATH": out}
    lines = [f"{name}={value}\n" for name, value in (variables | NCCL_VARIABLES).items()]
    (out / "env").write_text("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("out", nargs="?", type=Path, help="the folder for the libraries and `env`")
    task.add_argument("--print-flags", action="store_true", help="print the compile flags")
    arguments = parser.parse_args()
    if arguments.print_flags:
        print(shlex.join(compile_flags()))
    else:
        build(arguments.out.absolute())


if __name__ == "__main__":
    main()
