"""After a skip, a job ends with the same values as one that has left the block out."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from stepping import batch, layers, replicated, sharded, values_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import watchdog
from harness import assert_healthy
from harness.order import hang

pytestmark = pytest.mark.preload(
    "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"
)


class Blocks:
    """Runs blocks, of which one is skipped at its end, or else is left out."""

    def __init__(self, bad, is_skipped):
        self.bad, self.is_skipped = bad, is_skipped

    def run(self, number, body, *parts):
        if number != self.bad or self.is_skipped:
            with watchdog.step(*parts, max_share=1) as step:
                body(number, step.skip if (number, dist.get_rank()) == (self.bad, 1) else bool)
            assert step.skipped == (number == self.bad)


def assert_same(train, *bad):
    for each in bad:
        assert train(Blocks(each, True)) == train(Blocks(each, False)), (train.__name__, each)


def plainly(blocks, model, *optimizers):
    def body(number, fault):
        model(batch(number)).square().mean().backward()
        fault()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()

    for number in range(3):
        blocks.run(number, body, model, optimizers)
    return values_of(model)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


class CountsInGroup(torch.optim.Optimizer):
    """Keeps its count where apex's FusedAdam does."""

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for each in group["params"]:
                each.data -= each.grad * 0.1 / group["step"]


class Centered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, inputs):
        if self.mean is None:
            self.mean = inputs.mean(0)
        if not hasattr(self, "spread"):
            self.register_buffer("spread", inputs.std())
        return (inputs - self.mean) / self.spread


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, inputs):
        self.history.append(inputs.abs().max())
        return inputs / sum(self.history).detach()

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


def test_new_settings_new_buffers_and_extra_state_are_put_back(run_gloo):
    def job(rank):
        def count_in_group(blocks):
            weights = list((model := replicated()).parameters())
            return plainly(blocks, model, CountsInGroup(weights[:2], {}), sgd(weights[2:]))

        def fill_buffers(blocks):
            model = nn.Sequential(Centered(), layers())
            return plainly(blocks, model, sgd(model.parameters()))

        def keep_extra_state(blocks):
            model = nn.Sequential(layers(), Scaled())
            optimizer = sgd(model.parameters())

            def body(number, fault):
                model(batch(number)).sum().backward()
                fault()

            for number in range(3):
                blocks.run(number, body, model, optimizer)
            return [each.item() for each in model[1].history]

        assert_same(count_in_group, 0)
        assert_same(fill_buffers, 0)
        assert_same(keep_extra_state, 1)

    assert_healthy(run_gloo(job, 2))


@pytest.mark.parametrize("words", ["first buffer, 'mean'", "lazy module"])
def test_a_skip_raises_if_its_block_has_set_a_module_up(run_gloo, words):
    def job(rank):
        model = nn.Sequential(layers(), nn.LazyBatchNorm1d(affine=False))
        with watchdog.step(model, sgd(model.parameters())) as step:
            if "lazy" in words:
                model(batch(0))
            else:
                model.register_buffer("mean", batch(0))
            step.skip()

    (rank,) = run_gloo(job, 1)
    assert (rank.error, words in rank.message) == ("RuntimeError", True)


def test_gradients_outlive_a_skip_unless_they_are_used_up(run_gloo):
    def job(rank):
        def overflow(blocks):
            optimizer = sgd((model := replicated()).parameters())
            scaler = torch.amp.GradScaler("cpu")

            def body(number, fault):
                loss = model(batch(number)).sum() * (torch.inf if number == 1 else 1)
                scaler.scale(loss).backward()
                fault()
                if number % 2:
                    scaler.step(optimizer)
                    scaler.update()

            def first(number, fault):
                optimizer.zero_grad()
                body(number, fault)

            for number in range(4):
                if number == blocks.bad and not blocks.is_skipped:
                    optimizer.zero_grad()
                blocks.run(number, body if number % 2 else first, model, optimizer)
            return values_of(model), scaler.get_scale()

        def slower_optimizer(blocks):
            weights = list((model := replicated()).parameters())
            fast, slow = sgd(weights[:2]), sgd(weights[2:])
            due = [[fast], [fast], [fast, slow]] * 2

            def body(number, fault):
                model(batch(number)).square().mean().backward()
                fault()
                for optimizer in due[number]:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=set_to_none)

            for number in range(6):
                blocks.run(number, body, model, due[number])
            return values_of(model)

        def micro_batches_outside(blocks):
            optimizer = sgd((model := replicated()).parameters())

            def body(number, fault):
                model(batch(number)).square().mean().backward()
                fault()
                optimizer.step()
                optimizer.zero_grad(set_to_none=set_to_none)

            for number in range(3):
                with model.no_sync():
                    model(batch(10 + number)).square().mean().backward()
                blocks.run(number, body, model, optimizer)
            return values_of(model)

        assert_same(overflow, 2)
        for set_to_none in (True, False):  # noqa: B007
            assert_same(slower_optimizer, 1, 4)
            assert_same(micro_batches_outside, 1)

    assert_healthy(run_gloo(job, 2, limit=120))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.ModuleList(layers() for _ in range(3))

    def forward(self, inputs, branch):
        return self.each[branch](inputs)


def test_gradients_of_a_branch_that_only_an_earlier_block_took_are_reduced(run_gloo):
    def job(rank):
        def train(blocks):
            model = DistributedDataParallel(Branches(), find_unused_parameters=True)
            optimizer = torch.optim.AdamW(model.parameters())

            def body(number, fault):
                with model.no_sync() if number < 2 else contextlib.nullcontext():
                    model(batch(number), min(number, 2)).square().mean().backward()
                fault()

            for number in range(4):
                blocks.run(number, body, model, optimizer)
            optimizer.step()
            return values_of(model, optimizer)

        assert_same(train, 1, 2)

    assert_healthy(run_gloo(job, 2))


@pytest.mark.parametrize(
    ("ranks", "switch"), [(2, "set_requires_gradient_sync"), (4, "set_requires_all_reduce")]
)
def test_gradients_that_fully_shard_has_yet_to_reduce_outlive_a_skip(run_gloo, ranks, switch):
    def job(rank):
        def train(blocks):
            optimizer = sgd((model := sharded()).parameters())

            def body(number, fault):
                getattr(model, switch)(number >= 2)
                model(batch(number)).square().mean().backward()
                fault()

            for number in range(4):
                blocks.run(number, body, model, optimizer)
            optimizer.step()
            return values_of(model)

        assert_same(train, 1, 2)

    assert_healthy(run_gloo(job, ranks, limit=120))


def test_a_first_step_is_skipped_though_on_hang_has_run_its_optimizer(run_gloo):
    def job(rank):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        optimizer, states = torch.optim.AdamW((model := replicated()).parameters()), []
        before = values_of(model, optimizer)
        watchdog.enable(on_hang=lambda: states.append(get_state_dict(model, optimizer)))
        dist.barrier()
        with watchdog.step(model, optimizer) as step, watchdog.section("stuck", timeout=2):
            hang() if rank else dist.barrier()
        assert step.skipped
        assert states
        assert values_of(model, optimizer) == before

    assert_healthy(run_gloo(job, 2))


def test_a_change_through_data_is_undone_or_makes_the_skip_raise(run_gloo):
    def job(rank):
        def skip_after(change, **options):
            model = layers()
            before = values_of(model)
            with watchdog.step(model, sgd(model.parameters()), max_share=1, **options) as step:
                change(model[0].weight)
                model.to("cpu")
                step.skip()
            assert values_of(model) == before

        def assign(weight):
            weight.data = weight.data * 0.5

        def scale(weight):
            weight.data *= 0.5

        skip_after(lambda weight: weight.data.norm())
        compiled = torch.compile(lambda it: it.data + 1, backend="eager", fullgraph=True)
        skip_after(compiled)
        for change in (assign, scale, lambda weight: weight.data[0].add_(1)):
            skip_after(change, keep_copy=True)
            with pytest.raises(RuntimeError, match="changed in place"):
                skip_after(change)

    assert_healthy(run_gloo(job, 1))


def test_a_skip_reads_a_mode_that_is_a_property(run_gloo):
    def job(_):
        class AlwaysEvaluating(nn.Linear):
            training = property(lambda _: False)

        model = nn.Linear(2, 2)
        model.__class__ = AlwaysEvaluating
        with watchdog.step(model, torch.optim.SGD(model.parameters())) as step:
            step.skip()
        assert step.skipped

    assert_healthy(run_gloo(job, 2))
