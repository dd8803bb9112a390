"""Lists the parameters and buffers of nn.Modules, so that the ranks' models can be compared."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from . import values

_MOST_MODELS = 4
_MOST_SUBMODULES = 4096  # At most this many submodules are visited, over all models together.
_MOST_TENSORS = 512  # A model with more tensors has its like layers joined, or else is left out.
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


def module_states(modules: list[object]) -> list[dict[str, object]]:
    """Returns a ModuleState of csrc/core/model/variables.h for each outermost module."""
    wrappers = (each for each in modules if values.is_a(each, DistributedDataParallel))
    wrapped = [values.module_members(each)[2].get("module") for each in wrappers]
    states: list[dict[str, object]] = []
    seen: set[int] = set()
    for model in wrapped + modules:
        if id(model) in seen or values.is_a(model, DistributedDataParallel):
            continue
        tensors = list(_tensors_of(model, "", seen))
        if len(tensors) > _MOST_TENSORS:
            tensors = _with_layers_joined(tensors)
        # We drop a model that was cut short, because its other tensors would seem to be missing.
        if len(seen) > _MOST_SUBMODULES or len(states) == _MOST_MODELS:
            break
        if 0 < len(tensors) <= _MOST_TENSORS:
            states.append({"name": values.class_name(type(model)), "tensors": tensors})
    return states


def _tensors_of(module: object, prefix: str, seen: set[int]) -> Iterator[dict[str, Any]]:
    seen.add(id(module))
    parameters, buffers, children = values.module_members(module)
    for name, tensor in (parameters | buffers).items():
        if tensor is not None:
            yield {
                "name": prefix + name,
                "is_buffer": name in buffers,
                **_size(tensor, name in buffers),
            }
    for name, child in children.items():
        if id(child) not in seen and len(seen) <= _MOST_SUBMODULES:
            yield from _tensors_of(child, f"{prefix}{name}.", seen)


def _size(tensor: Any, is_buffer: bool) -> dict[str, object]:
    if not values.is_plain_tensor(tensor):
        return {"shape": f"a {values.class_name(type(tensor))}", "count": 0}
    state = "" if is_buffer or tensor.requires_grad else "frozen "
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"shape": f"{state}{dtype}{list(tensor.shape)}", "count": tensor.numel()}


def _with_layers_joined(tensors: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins the tensors whose names differ only in their numbers, as `layers.*.weight`."""
    alike = collections.defaultdict(list)
    for each in tensors:
        alike[_LAYER_NUMBER.sub("*", each["name"]), each["is_buffer"]].append(each)
    joined = []
    for (name, is_buffer), group in alike.items():
        shapes = collections.Counter(each["shape"] for each in group)
        shape = " + ".join(f"{times} x {each}" for each, times in sorted(shapes.items()))
        count = sum(each["count"] for each in group)
        joined.append({"name": name, "is_buffer": is_buffer, "shape": shape, "count": count})
    return joined
