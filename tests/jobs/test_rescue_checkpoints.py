"""dcp.save inside on_hang writes a whole checkpoint of one step, or none and says why."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

import watchdog
from harness import assert_verdict, ones, warm_up
from harness.order import hang, meet, post, wait_for, wait_until_blocked

pytestmark = pytest.mark.preload(
    "torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"
)


class Copy(torch.optim.Optimizer):
    """Steps by a copy, which the stand-in can run, and counts on the CPU, as Adam does."""

    def __init__(self, weights):
        super().__init__([weights], {})
        self.weights, self.count, self.meanwhile = weights, torch.tensor(0), lambda: None

    def step(self, new):
        self.count += 1
        self.meanwhile()
        self.weights.copy_(new)


def load(path):
    """Returns every tensor of a checkpoint, whole."""
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    tensors = {
        name: torch.full(each.size, -7, dtype=each.properties.dtype)
        for name, each in entries.items()
        if hasattr(each, "size")
    }
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(tensors, checkpoint_id=path, no_dist=True)
    return tensors


def values(path):
    return {name: each.tolist() for name, each in load(path).items()}


def shard(weights):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return DTensor.from_local(weights, mesh, [Shard(0)])


def arm(save, **settings):
    meet("armed")
    watchdog.enable(on_hang=save, **settings)
    meet("all armed")


def stall(rank, save, **settings):
    """Rank 1 stalls once the others wait for it."""
    arm(save, **settings)
    if rank == 1:
        wait_until_blocked(0, *range(2, dist.get_world_size()))
        with watchdog.section("the stall", timeout=0.1):
            hang()
    dist.all_reduce(ones())


def assert_refused(run, ranks, reason):
    assert all(f"the checkpoint saved was not written: {reason}" in each.log for each in ranks)
    assert not any("callback failed" in each.log for each in ranks)
    assert not (run.folder / "saved").exists()


@pytest.mark.parametrize("fault", ["stall", "crash"])
def test_fsdp_is_saved_with_its_optimizer_from_the_middle_of_a_pass(run_gloo, fault):
    def job(rank):
        torch.manual_seed(0)
        model, mesh = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), init_device_mesh("cpu", (2,))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = torch.optim.AdamW(model.parameters())

        def save():
            dcp.save(dict(model.named_parameters()), checkpoint_id="parameters")
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="saved")

        watchdog.enable(on_hang=save)
        model(torch.full((2, 4), 1.0 + rank)).sum().backward()
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="wanted")
        loss = model(torch.ones(2, 4)).sum()
        meet()
        if rank == 1:
            wait_until_blocked(0)
            if fault == "crash":
                raise KeyError("label")
            with watchdog.section("the stall", timeout=0.1):
                hang()
        loss.backward()

    ranks = run_gloo(job, 2)
    assert [each.error for each in ranks] == (
        ["PeerError", "KeyError"] if fault == "crash" else ["StallError"] * 2
    )
    wanted = values(run_gloo.folder / "wanted")
    assert "optimizer.state.1.weight.exp_avg" in wanted
    assert values(run_gloo.folder / "saved") == wanted
    parameters = values(run_gloo.folder / "parameters")
    assert parameters == {name[6:]: each for name, each in wanted.items() if "model." in name}
    assert "on_hang has saved the checkpoint saved" in ranks[0].log


@pytest.mark.parametrize("ending", ["success", "a full disk", "a stuck disk", "more training"])
def test_an_older_checkpoint_stays_whole_until_the_new_one_is(run_gloo, ending):
    def job(rank):
        local = torch.zeros(2)
        optimizer, state = Copy(local), {"weights": shard(local)}
        dcp.save(state, checkpoint_id="saved")
        local += 1 + rank

        class Writer(dcp.FileSystemWriter):
            def write_data(self, plan, planner):
                written = super().write_data(plan, planner)
                if rank == 1 and ending == "a full disk":
                    raise OSError("No space left on device")
                if rank == 1 and ending == "a stuck disk":
                    hang()
                if rank == 1 and ending == "more training":
                    trainer = threading.Thread(target=optimizer.step, args=[torch.ones(2)])
                    trainer.start()
                    trainer.join()
                return written

        limit = 5 if ending == "a stuck disk" else 40
        stall(rank, lambda: dcp.save(state, storage_writer=Writer("saved")), on_hang_timeout=limit)

    ranks = run_gloo(job, 2)
    assert_verdict(ranks, "StallError")
    saved = run_gloo.folder / "saved"
    assert values(saved) == {"weights": [1, 1, 2, 2] if ending == "success" else [0] * 4}
    if ending == "a stuck disk":  # On a busy machine the time may be up at an earlier stage.
        assert "no time is left: rank" in ranks[0].log or "did not finish" in ranks[0].log
        return
    assert len(os.listdir(saved)) == (5 if ending == "success" else 3)
    said = {
        "success": "has saved",
        "a full disk": "not written: rank 1 has failed with OSError: No space left on device",
        "more training": "not written: rank 1 went on training",
    }
    assert said[ending] in ranks[0].log


def test_a_rescue_removes_an_earlier_rescues_files_but_not_those_of_an_async_save(run_gloo):
    def job(rank):
        side, local = dist.new_group(), torch.zeros(2)
        state = {"weights": shard(local)}
        dcp.save(state, checkpoint_id="saved")

        class Writer(dcp.FileSystemWriter):
            def write_data(self, plan, planner):
                written = super().write_data(plan, planner)
                post(f"written{rank}")
                wait_for("rescued")
                return written

        def save():
            for _ in range(2):
                dcp.save(state, checkpoint_id="saved")
            post("rescued")

        local += 1
        saving = dcp.async_save(state, storage_writer=Writer("saved"), process_group=side)
        wait_for(f"written{rank}")
        try:
            stall(rank, save, on_hang_timeout=40)
        finally:
            saving.result()

    run_gloo(job, 2)
    assert values(run_gloo.folder / "saved") == {"weights": [1] * 4}
    assert len(list(run_gloo.folder.glob("saved/*rescue*"))) == 2


REASONS = {
    "behind": "the ranks are at different steps (optimizer steps: 1 on rank 0; 0 on rank 1)",
    "behind in updates by hand": "the ranks are at different steps ('weights' has been changed",
    "inside": "the weights of rank 1 are inside an optimizer step",
    "alone": "it would hold only 2 of the 4 values of 'weights'. Call dcp.save on every rank",
}


@pytest.mark.parametrize("case", REASONS)
def test_a_state_that_is_not_whole_and_of_one_step_is_refused(run_gloo, case):
    def job(rank):
        optimizer, state = Copy(torch.zeros(2)), {"weights": shard(torch.zeros(2))}

        def save():
            dcp.save(state, checkpoint_id="saved", no_dist=case == "alone")
            post("went on")

        arm(save)
        if case == "inside" and rank == 1:
            optimizer.meanwhile = lambda: stall(rank, save)
        if case == "inside" or (case, rank) == ("behind", 0):
            optimizer.step(torch.ones(2))
        if case == "behind in updates by hand":
            optimizer = Copy(state["weights"])
            optimizer.step(state["weights"] + 1)
            if rank == 0:
                state["weights"].add_(1)
        stall(rank, save)

    ranks = run_gloo(job, 2)
    assert_refused(run_gloo, ranks, REASONS[case])
    assert not (run_gloo.folder / "went on.event").exists()


def test_a_dead_rank_is_named_and_a_survivor_may_save_its_replica_alone(run_gloo):
    def job(rank):
        def save():
            dcp.async_save({"weights": ones()}, checkpoint_id="replica", no_dist=True).result()
            dcp.save({"weights": ones()}, checkpoint_id="saved")

        arm(save)
        if rank == 0:
            wait_until_blocked(1)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(ones())

    assert_refused(run_gloo, run_gloo(job, 2)[1:], "it needs rank 0 (dead or unreachable)")
    assert values(run_gloo.folder / "replica") == {"weights": [1] * 4}


def test_a_crashed_rank_that_has_destroyed_its_groups_does_not_save_alone(run_gloo):
    def job(rank):
        arm(lambda: dcp.save({f"stage {rank}": ones()}, checkpoint_id="saved"), on_hang_timeout=3)
        try:
            if rank == 1:
                wait_until_blocked(0)
                raise KeyError("label")
            dist.all_reduce(ones())
        finally:
            dist.destroy_process_group()

    assert [each.error for each in run_gloo(job, 2)] == ["PeerError", "KeyError"]
    assert not (run_gloo.folder / "saved").exists()


def test_a_step_that_was_skipped_and_undone_does_not_count(run_gloo):
    def job(rank):
        weights = ones()
        first, last = Copy(weights), Copy(ones())

        def save():
            dcp.save({"weights": weights}, checkpoint_id="saved")

        arm(save)
        with watchdog.step(nn.Identity(), first, last) as step:
            if rank == 1:
                wait_for("stepped")
                step.skip()
            first.step(torch.zeros(4))
            post("stepped")
            last.step(torch.zeros(4))
        stall(rank, save)

    assert_verdict(run_gloo(job, 2), "StallError")
    assert values(run_gloo.folder / "saved") == {"weights": [1] * 4}


def test_tainted_data_is_refused(run_gloo):
    def job(rank):
        weights = ones()
        arm(lambda: dcp.save({"weights": weights}, checkpoint_id="saved"))
        dist.all_reduce(weights, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
        watchdog.fence()

    assert_refused(run_gloo, run_gloo(job, 2), "the report is tainted")


def test_a_subgroup_saves_by_itself_and_nobody_waits_for_a_rank_that_does_not_save(run_gloo):
    def job(rank):
        pair = dist.new_group([1, 2])

        def save():
            if rank > 0:
                dcp.save({f"of {rank}": ones()}, checkpoint_id="pair", process_group=pair)
                dcp.save({"weights": ones()}, checkpoint_id="saved")

        stall(rank, save, on_hang_timeout=600)

    reason = "on rank 0, on_hang has ended without this call of dcp.save"
    assert_refused(run_gloo, run_gloo(job)[1:], reason)
    assert values(run_gloo.folder / "pair") == {"of 1": [1] * 4, "of 2": [1] * 4}


@pytest.mark.parametrize("has_own_counter", [False, True])
def test_a_step_that_is_only_queued_on_the_gpu_does_not_count(run_nccl, has_own_counter):
    def job(rank):
        news = [torch.full((4,), number).cuda() for number in (0.0, 1.0, 2.0)]
        optimizer = Copy(news[0])
        counter = f"count {rank}" if has_own_counter else "count"
        state = {f"weights {rank}": optimizer.weights, counter: optimizer.count}

        def save():
            dcp.save(state, checkpoint_id="saved")

        warm_up()
        arm(save)
        optimizer.step(news[1])
        torch.cuda.synchronize()
        if rank == 1:
            wait_for("queued")
            wait_until_blocked(0)
            with watchdog.section("the stall", timeout=0.1):
                hang()
        dist.all_reduce(news[2])
        optimizer.step(news[2])
        post("queued")
        optimizer.weights.tolist()

    ranks = run_nccl(job, 2)
    assert_verdict(ranks, "StallError")
    if has_own_counter:
        assert_refused(run_nccl, ranks, "'count 0' is of a later step than the weights")
    else:
        wanted = {"weights 0": [1] * 4, "weights 1": [1] * 4, "count": 1}
        assert values(run_nccl.folder / "saved") == wanted


@pytest.mark.parametrize("case", ["in a block", "as before", "after both", "after a backward pass"])
def test_a_hang_between_two_optimizers_of_one_step_saves_nothing(run_gloo, case):
    def job(rank):
        first, last = Copy(ones()), Copy(ones())

        def save():
            dcp.save({"weights": first.weights}, checkpoint_id="saved")

        def step(optimizer):
            if optimizer is first or case == "after a backward pass":
                ones().requires_grad_().sum().backward()
            optimizer.step(torch.zeros(4))

        arm(save)
        if case == "in a block":
            with watchdog.step(nn.Identity(), first, last, skip_on=MemoryError):
                step(first)
                stall(rank, save)
        for optimizer in (first, last, first, last)[: 4 if case == "after both" else 3]:
            step(optimizer)
        stall(rank, save)

    ranks = run_gloo(job, 2)
    if case.startswith("after"):
        assert values(run_gloo.folder / "saved") == {"weights": [0] * 4}
    else:
        assert_refused(run_gloo, ranks, "the weights of ranks 0-1 are between two optimizers")
