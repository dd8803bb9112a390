"""Builds the native extension for the user's torch, once, and loads it.

torch has no stable C++ ABI for process groups: an extension built for another torch loads without
complaint and then calls the wrong functions. So the package ships sources instead of a binary.
"""

from .errors import BuildError
from .loader import load_native

__all__ = ["BuildError", "load_native"]
