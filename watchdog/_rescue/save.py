"""Takes a planner and a storage writer through a save, with a check between any two stages."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from .._session import logger, session
from .._torch import private
from . import checks, steps
from .draft import draft_for
from .group import Group, NotSaved, Rescue


def save(
    rescue: Rescue,
    state_dict: dict[str, Any],
    storage_writer: StorageWriter,
    process_group: dist.ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: SavePlanner | None = None,
    **_: object,
) -> Metadata:
    """Stands in for the body of `dcp.save`. Logs the reason and raises, if it does not save."""
    path = getattr(storage_writer, "checkpoint_id", type(storage_writer).__name__)
    try:
        if rescue.report.tainted:
            raise NotSaved("the report is tainted, so tensors may hold wrong values")
        # Torch passes no_dist=True by itself once the groups have been destroyed.
        if rescue.report.world == "default" and not dist.is_initialized():
            raise NotSaved("this rank has no process group any more")
        members = [rescue.rank] if no_dist else _members_of(process_group)
        group = rescue.group(members, members[coordinator_rank])
        metadata = _Save(rescue, group, storage_writer, planner).run(state_dict)
    except BaseException as error:
        text = session.masked(f"the checkpoint {path} was not written: {_reason(rescue, error)}")
        logger.error("watchdog: %s", text)
        if isinstance(error, NotSaved):
            raise NotSaved(text) from None
        raise
    if group.is_leader:
        logger.warning("watchdog: on_hang has saved the checkpoint %s", session.masked(str(path)))
    return metadata


class _Save:
    def __init__(
        self, rescue: Rescue, group: Group, writer: StorageWriter, planner: SavePlanner | None
    ) -> None:
        self._rescue, self._group, self._draft = rescue, group, draft_for(writer)
        self._writer = self._draft.writer
        self._planner = private.without_plan_cache(planner or DefaultSavePlanner())
        self._metadata = Metadata({})  # Only the leader fills this in.

    def run(self, state: dict[str, Any]) -> Metadata:
        try:
            self._agree_on_step()
            offer = self._offer(state)
            plan = self._agree_on_plans(offer)
            results = self._write(plan)
            self._check_unchanged(offer, plan)
            return self._publish(results)
        except BaseException as error:
            if self._group.give_up(session.masked(_reason(self._rescue, error))):
                self._draft.discard()
            raise

    def _agree_on_step(self) -> None:
        checks.check_one_step(self._group.gather(self._rescue.position, "called dcp.save"))
        self._group.broadcast()

    def _offer(self, state: dict[str, Any]) -> checks.Offer:
        is_leader, rank = self._group.is_leader, self._group.members.index(self._rescue.rank)
        state = _with_shards(state, private.shards_of_gathered_parameters())
        self._planner.set_up_planner(state, self._writer.storage_meta(), is_leader)
        takes_rank = "kwargs" in inspect.signature(self._writer.set_up_storage_writer).parameters
        self._writer.set_up_storage_writer(is_leader, **({"rank": rank} if takes_rank else {}))
        plan = self._writer.prepare_local_plan(self._planner.create_local_plan())
        ahead = set()
        if self._rescue.position.is_cpu_ahead:
            on_gpu = {name for name, each in self._tensors().items() if each.device.type != "cpu"}
            ahead = {each.index.fqn for each in plan.items} - on_gpu
        versions = private.versions_of(self._tensors())
        return checks.Offer(plan, ahead, versions, self._rescue.has_counted_steps)

    def _agree_on_plans(self, offer: checks.Offer) -> SavePlan:
        offers = self._group.gather(offer, "planned its part")
        plans: list[SavePlan] = []
        if self._group.is_leader:
            if not all(each.has_counted_steps for each in offers.values()):
                checks.check_equal_updates(offers)
            plans, self._metadata = self._planner.create_global_plan(checks.share_out(offers))
            checks.check_whole(self._metadata, is_alone=len(offers) == 1)
            plans = self._writer.prepare_global_plan(plans)
        return self._draft.begin(self._group.scatter(plans))

    def _write(self, plan: SavePlan) -> list[WriteResult]:
        return self._writer.write_data(self._planner.finish_plan(plan), self._planner).wait()

    def _check_unchanged(self, offer: checks.Offer, plan: SavePlan) -> None:
        """Makes sure that the job, which on_hang does not stop, has left the state alone."""
        before, now = self._rescue.position, steps.position()
        versions = private.versions_of(self._tensors())
        # A CPU that is ahead counts changes that its GPU has yet to make, so versions are ignored.
        written = () if before.is_cpu_ahead else (each.index.fqn for each in plan.items)
        if now != before or any(versions.get(name) != offer.versions.get(name) for name in written):
            raise NotSaved(f"rank {self._rescue.rank} went on training while it was saved")

    def _publish(self, results: list[WriteResult]) -> Metadata:
        by_rank = self._group.gather(results, "written its part")
        if self._group.is_leader:
            self._group.commit()
            self._draft.publish(self._metadata, list(by_rank.values()))
        published: Metadata = self._group.broadcast(self._metadata)
        return published

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Returns the tensors by their names in the plan, which torch's planners keep."""
        entries = getattr(self._planner, "state_dict", {})
        return {name: each for name, each in entries.items() if isinstance(each, torch.Tensor)}


def _members_of(group: dist.ProcessGroup | None) -> list[int]:
    return private.ranks_in_world(group or private.DEFAULT_GROUP.get())


def _reason(rescue: Rescue, error: BaseException) -> str:
    if isinstance(error, NotSaved):
        return str(error)
    first_line = str(error).partition("\n")[0]
    return f"rank {rescue.rank} has failed with {type(error).__name__}: {first_line}"


def _with_shards(value: Any, shards: Mapping[int, torch.Tensor]) -> Any:
    """Replaces the gathered copies that an FSDP module has as its parameters during a pass. They
    may have a lower precision, or be the very result that the stuck call has not delivered."""
    if shards and isinstance(value, Mapping):
        return {name: _with_shards(each, shards) for name, each in value.items()}
    if shards and type(value) is list:
        return [_with_shards(each, shards) for each in value]
    return shards.get(id(value), value)
