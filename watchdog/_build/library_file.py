"""A built library as we store it: the library, its core if it is an adapter, a length and a checksum.

The dynamic loader ignores all that follows the library. An adapter carries its core so that this one
file is all that COLLECTIVE_WATCHDOG_NATIVE has to name.
"""

from __future__ import annotations

import zlib

from .target import Target

_NUMBER_BYTES = 4


def pack(library: bytes, core: bytes = b"") -> bytes:
    content = library + core + _number(len(core))
    return content + _number(zlib.crc32(content))


def fits(content: bytes, target: Target) -> bool:
    checksum = zlib.crc32(memoryview(content)[:-_NUMBER_BYTES])
    return content[-_NUMBER_BYTES:] == _number(checksum) and target.abi.encode() in content


def core_in(content: bytes) -> bytes:
    end = len(content) - 2 * _NUMBER_BYTES
    return content[end - int.from_bytes(content[end:-_NUMBER_BYTES], "little") : end]


def _number(value: int) -> bytes:
    return value.to_bytes(_NUMBER_BYTES, "little")
