"""One file per build. Reading it takes no lock and writes nothing, so a cache can be read-only."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import zlib

from .sources import source_hash
from .target import Target

CACHE_VARIABLE = "COLLECTIVE_WATCHDOG_CACHE_DIR"
_CHECKSUM_BYTES = 4


def cache_dir() -> str:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return os.path.abspath(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):  # The XDG specification says to ignore a relative path.
        base = os.path.abspath(os.path.expanduser("~/.cache"))
    return os.path.join(base, "collective-watchdog")


def entry_path(target: Target, root: str) -> str:
    key = hashlib.sha256(f"{target.abi} {source_hash(root)}".encode()).hexdigest()[:20]
    name = f"torch-{target.torch_version}-{sys.implementation.cache_tag}-{key}.so"
    return os.path.join(cache_dir(), name)


def is_usable(path: str, target: Target) -> bool:
    """Loading a truncated library, or one for another torch, would crash rather than fail."""
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError:
        return False
    library = memoryview(content)[:-_CHECKSUM_BYTES]
    return content[-_CHECKSUM_BYTES:] == _checksum(library) and target.abi.encode() in content


def store(path: str, library: bytes) -> None:
    """The dynamic loader ignores the checksum that follows the library."""
    write_atomically(path, library + _checksum(library))


def write_atomically(path: str, content: bytes) -> None:
    partial = f"{path}.{os.urandom(6).hex()}.partial"
    try:
        with open(partial, "xb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def _checksum(library: bytes | memoryview) -> bytes:
    return zlib.crc32(library).to_bytes(_CHECKSUM_BYTES, "little")
