"""Builds the two native libraries, once, and loads them.

The core depends only on Python. The c10d adapter depends on the very build of torch, whose process
groups have no stable C++ ABI: an adapter built for another torch loads without complaint and then
calls the wrong functions. So the package always ships its sources.
"""

from .errors import BuildError
from .loader import load_core, load_for, load_native

__all__ = ["BuildError", "load_core", "load_for", "load_native"]
