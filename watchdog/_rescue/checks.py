"""Decides whether the ranks' states make one whole checkpoint, and which rank writes what."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from .._base.grouping import grouped
from .group import NotSaved, describe
from .steps import Position


class Offer(NamedTuple):
    """Describes the entries of one rank's state."""

    plan: SavePlan
    # These entries are on the CPU, which has begun a later step than the GPU's weights.
    ahead: set[str]
    versions: dict[str, int]  # Torch counts the changes that are made to each tensor in place.
    has_counted_steps: bool


def check_one_step(positions: Mapping[int, Position]) -> None:
    if unknown := [rank for rank, each in positions.items() if each.steps is None]:
        raise NotSaved(f"we cannot tell which step the GPU has reached on {describe(unknown)}")
    if inside := [rank for rank, each in positions.items() if each.is_inside_step]:
        raise NotSaved(f"the weights of {describe(inside)} are inside an optimizer step")
    by_steps = grouped((each.steps, rank) for rank, each in positions.items())
    if len(by_steps) > 1:
        sides = (f"{steps} on {describe(ranks)}" for steps, ranks in list(by_steps.items())[:4])
        raise NotSaved(f"the ranks are at different steps (optimizer steps: {'; '.join(sides)})")
    if between := [rank for rank, each in positions.items() if each.is_between_optimizers]:
        raise NotSaved(f"the weights of {describe(between)} are between two optimizers of a step")


def check_equal_updates(offers: Mapping[int, Offer]) -> None:
    """Compares how often each shard was changed, for a job whose steps we have not seen."""
    first: dict[str, tuple[int, int]] = {}
    for rank, offer in offers.items():
        for name in sorted(_names(offer.plan, sharded=True) & offer.versions.keys()):
            other, version = first.setdefault(name, (rank, offer.versions[name]))
            if version != offer.versions[name]:
                raise NotSaved(
                    f"the ranks are at different steps ({name!r} has been changed {version} times "
                    f"on rank {other}, and {offer.versions[name]} times on rank {rank})"
                )


def share_out(offers: Mapping[int, Offer]) -> list[SavePlan]:
    """Gives each unsharded entry to the first rank that has it as of the weights' step.

    Torch would spread such entries over the ranks, and so mix their buffers and counters.
    """
    sharded = set().union(*(_names(each.plan, sharded=True) for each in offers.values()))
    plain = set().union(*(_names(each.plan, sharded=False) for each in offers.values()))
    if mixed := sharded & plain:
        raise NotSaved(f"{min(mixed)!r} is sharded on some ranks, and gathered on others")
    plans, taken = [], set[str]()
    for offer in offers.values():
        unwanted = offer.ahead | (taken & plain)
        items = [each for each in offer.plan.items if each.index.fqn not in unwanted]
        taken.update(each.index.fqn for each in items)
        plans.append(dataclasses.replace(offer.plan, items=items))
    if lacking := (sharded | plain) - taken:
        name = min(lacking)
        holders = describe(rank for rank, each in offers.items() if name in each.ahead)
        raise NotSaved(
            f"{name!r} is of a later step than the weights, as on {holders} the CPU has run ahead "
            "of the GPU. watchdog.fence() before optimizer.step() prevents that"
        )
    return plans


def check_whole(metadata: Metadata, is_alone: bool) -> None:
    """Makes sure that the shards cover each tensor, which torch does not for a lone rank."""
    for name, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            held, size = sum(math.prod(each.sizes) for each in entry.chunks), math.prod(entry.size)
            if held < size:
                cure = ". Call dcp.save on every rank, without no_dist=True" if is_alone else ""
                raise NotSaved(f"it would hold only {held} of the {size} values of {name!r}{cure}")


def _names(plan: SavePlan, *, sharded: bool) -> set[str]:
    def is_wanted(item: WriteItem) -> bool:
        return (item.type is WriteItemType.SHARD) == sharded

    return {each.index.fqn for each in filter(is_wanted, plan.items)}
