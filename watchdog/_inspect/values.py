"""Describes the job's objects without running any of their code, and without reading a GPU.

Only the methods of built-in types are called here. Even isinstance() is avoided, because it may
run a `__class__` property.
"""

import collections
import contextlib
import itertools
import sys
import zlib
from collections.abc import Iterable, Mapping
from pathlib import PosixPath
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import torch

from .._native import Measure, is_user_file

_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, collections.deque, range, bytes)
_MOST_HASHED_ITEMS = 64
_MOST_HASHED_LETTERS = 1024
_bases_of = vars(type)["__mro__"].__get__
_namespace_of = vars(type)["__dict__"].__get__
class_name = vars(type)["__name__"].__get__


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), kinds)


def is_data(value: object) -> bool:
    """Returns False for classes, modules, functions and properties."""
    return not is_a(value, (type, ModuleType)) and _class_attribute(value, "__get__") is None


def is_plain_tensor(value: object) -> bool:
    """Returns whether the value is a tensor whose shape can be read without a call into Python."""
    is_plain = type(value) is torch.Tensor or type(value) is torch.nn.Parameter
    return is_plain and not torch.overrides.has_torch_function((value,))


def describe(value: Any) -> dict[str, object]:
    """Returns the fields of a Variable in csrc/core/model/variables.h, but for its name."""
    numpy: Any = sys.modules.get("numpy")
    if numpy is not None and is_a(value, (numpy.integer, numpy.floating, numpy.bool_)):
        value = numpy.generic.item(value)
    if value is None or type(value) is bool:
        return {"measure": Measure.FLAG, "value": repr(value)}
    if is_a(value, int) and int.bit_length(value) <= 64:
        return {"measure": Measure.INTEGER, "value": int.__repr__(value)}
    if is_a(value, float):
        return {"measure": Measure.FRACTION, "value": float.__format__(value, ".6g")}
    if is_a(value, str) or type(value) is PosixPath:
        text = value if is_a(value, str) else str(value)
        return {"measure": Measure.TEXT, "digest": _digest([text])}
    if is_plain_tensor(value) or (numpy is not None and type(value) is numpy.ndarray):
        with contextlib.suppress(RuntimeError):  # A nested tensor has no shape.
            return {"measure": Measure.SHAPE, "value": str(list(value.shape))}
    for kind in _CONTAINERS:
        if is_a(value, kind):
            items = list(itertools.islice(kind.__iter__(value), _MOST_HASHED_ITEMS))
            digest = _digest(each for each in items if type(each) is str)
            with contextlib.suppress(OverflowError):  # A range can be longer than len() can say.
                length = str(kind.__len__(value))
                return {"measure": Measure.LENGTH, "value": length, "digest": digest}
    return {"measure": Measure.OTHER}


def _digest(texts: Iterable[str]) -> int:
    starts = [str.__getitem__(each, slice(_MOST_HASHED_LETTERS)) for each in texts]
    return zlib.crc32("\0".join(starts).encode(errors="replace"))


def own_attributes(owner: object) -> Mapping[str, Any]:
    """Returns what vars() would, or nothing if the object's class has a `__dict__` of its own."""
    getter = _class_attribute(owner, "__dict__")
    is_built_in = is_a(getter, (GetSetDescriptorType, MemberDescriptorType))
    found = getter.__get__(owner) if is_built_in else None
    return found if type(found) is dict else {}


def _class_attribute(owner: object, name: str) -> Any:
    for base in _bases_of(type(owner)):
        if name in (namespace := _namespace_of(base)):
            return namespace[name]
    return None


def attributes_named(
    owner: object, words: set[str], with_methods: bool
) -> tuple[dict[str, object], set[str]]:
    """Returns the object's attributes whose names are in `words`, and the names to look for in
    those attributes in turn.

    A property or a `__len__` cannot be called, so the attributes that its code names stand for it.
    That leads from a DataLoader to the length of its sampler or its dataset. `with_methods` does
    the same for the user's methods, since one rank may have left a method that another is still in.
    """
    own = own_attributes(owner)
    namespaces = [own, *map(_namespace_of, _bases_of(type(owner))[:-1])]
    pending = words | {"__len__"}
    if is_a(owner, torch.nn.Module):
        namespaces += module_members(owner)
        pending |= {"training"}
    found: dict[str, Any] = {}
    while pending:
        words = words | pending
        for namespace in namespaces:
            for name in pending:
                if name in namespace:
                    found.setdefault(name, namespace[name])
        behind = (_words_behind(*each, with_methods) for each in found.items())
        pending = set(itertools.chain(*behind)) - words
    for name, value in found.items():
        if type(value) is MemberDescriptorType:
            with contextlib.suppress(AttributeError, TypeError):  # A slot may be empty.
                found[name] = value.__get__(owner)
    return {name: found[name] for name in sorted(found) if not name.startswith("__")}, words


def _words_behind(name: str, value: Any, with_methods: bool) -> tuple[str, ...]:
    function = value.fget if type(value) is property else value
    if type(function) is not FunctionType:
        return ()
    is_getter = function is not value or name == "__len__"
    code = function.__code__
    return code.co_names if is_getter or (with_methods and is_user_file(code.co_filename)) else ()


def module_members(module: object) -> list[Any]:
    """Returns the dicts of an nn.Module's own parameters, buffers and children."""
    own = own_attributes(module)
    members = (own.get(name) for name in ("_parameters", "_buffers", "_modules"))
    return [dict(dict.items(each)) if isinstance(each, dict) else {} for each in members]
