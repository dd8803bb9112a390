"""Learns which module or parameters the calls of DDP and FSDP are for."""

import collections
import functools
import weakref
from collections.abc import Iterator

from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from .. import _native as native
from .._session import report_missing
from .._torch import private
from .patches import Patches

_Named = list[tuple[str, Parameter]]

# The key is the model's id, because a model need not be hashable.
_replicated: weakref.WeakValueDictionary[int, DistributedDataParallel] = (
    weakref.WeakValueDictionary()
)


def install(patches: Patches) -> None:
    if private.DDP:
        patches.before(*private.SET_UP_DDP, lambda model: _replicated.setdefault(id(model), model))
    # Importing FSDP takes a second, so we hook it only once the job has imported it.
    if private.is_fsdp_loaded():
        _watch_fsdp(patches)
    elif private.FSDP_START:
        watch_once = functools.cache(functools.partial(_watch_fsdp, patches))
        patches.before(
            *private.ADD_MODULE_STATE, lambda _: private.is_fsdp_loaded() and watch_once()
        )


def replicating(
    modules: list[Module], among: list[DistributedDataParallel]
) -> list[DistributedDataParallel]:
    """Returns the DDP models that are `among` these modules, and those that wrap one of them."""
    found = {id(each): each for each in among}
    for reference in _replicated.valuerefs():
        model = reference()
        if model is not None and id(model) not in found and id(model.module) in map(id, modules):
            found[id(model)] = model
    return list(found.values())


def gradient_buckets() -> list[tuple[int, str]]:
    """Returns the element count and name of each DDP bucket that its size identifies.

    DDP fills them as gradients become ready, which is mostly in the reverse of the model's order.
    """
    names: dict[int, set[str]] = collections.defaultdict(set)
    models = list(_replicated.values())
    for model in models:
        trained, kind = _trained(model), type(model.module).__name__
        names[_elements(trained)].add(f"all of {kind}")
        for bucket in _fill_buckets(trained[::-1], private.bucket_limits(model)):
            ends = dict.fromkeys((bucket[-1][0], bucket[0][0]))
            if len(bucket) < len(trained):
                names[_elements(bucket)].add(f"{kind}'s {' to '.join(ends)}")
    known = [(count, found.pop()) for count, found in names.items() if len(found) == 1 and count]
    return known + [
        (0, f"part of {type(each.module).__name__}") for each in models if len(models) == 1
    ]


def without_gradient() -> str:
    """Names some parameters that have no gradient, while others of their model have one."""
    names: list[str] = []
    for model in list(_replicated.values()):
        trained = _trained(model)
        # Gradients are not read during backward, when autograd changes them without the GIL.
        lacking = [
            name for name, each in trained if not native.is_in_backward() and each.grad is None
        ]
        names += lacking if len(lacking) < len(trained) else []
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _trained(model: DistributedDataParallel) -> _Named:
    return [(name, each) for name, each in model.module.named_parameters() if each.requires_grad]


def _elements(parameters: _Named) -> int:
    return sum(each.numel() for _, each in parameters)


def _fill_buckets(parameters: _Named, limits: tuple[int, int]) -> Iterator[_Named]:
    """Groups parameters as DDP does. `limits` are the bytes of the first and of later buckets."""
    bucket: _Named = []
    room = limits[0]
    for name, parameter in parameters:
        bucket.append((name, parameter))
        room -= parameter.numel() * parameter.element_size()
        if room <= 0:
            yield bucket
            bucket, room = [], limits[1]
    if bucket:
        yield bucket


def _watch_fsdp(patches: Patches) -> None:
    feature, methods = private.fsdp_names()
    report_missing([(name, feature.cost) for name in feature.missing])
    for method in methods if feature else ():
        patches.replace(
            *method,
            lambda original: native.wrap_for_subject(original, private.FSDP_MODULE_NAME),
        )
