"""watchdog.step(): a step takes effect on all ranks or on none."""

import contextlib
import os
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from stepping import batch, layers, replicated, run_out_of_memory, values_of
from torch import nn

import watchdog
from harness import assert_healthy, assert_verdict, at_line, check_sum, ones, set_torchs_timeout
from harness.order import hang, meet, post, wait_for, wait_for_log, wait_until, wait_until_blocked
from harness.webhook import Webhook

pytestmark = pytest.mark.preload("torch._dynamo")


class Copy(torch.optim.Optimizer):
    """Sets a weight to its gradient, because the stand-in runs copies but no kernels."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.copy_(weight.grad)


class Counting(torch.optim.Optimizer):
    """Wraps an optimizer as Lookahead does, and has a plain counter in its state."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.state["count"] = inner, inner.param_groups, 0

    def step(self):
        self.state["count"] += 1
        self.inner.step()


def one_weight():
    model = nn.Module()
    model.weight = nn.Parameter(ones())
    model.register_buffer("last", ones())
    return model, Copy(model.parameters(), {})


def plain_step(model, optimizer, number=0):
    model(batch(number)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_same_without(bad, train, steps=5):
    """`train` takes the steps' numbers, and returns the skipped ones and its final values."""
    skipped, values = train(range(steps))
    assert skipped == bad
    assert values == train([each for each in range(steps) if each not in bad])[1]


def test_each_kind_of_fault_is_skipped_and_the_same_groups_go_on(run):
    def job(rank):
        side, (model, optimizer), causes = dist.new_group(), one_weight(), []
        check_sum()
        check_sum(side)
        for number, fault in enumerate(["memory", "skip", None, "stall", "dtype", "order", None]):
            before = model.weight.tolist(), model.last.tolist()
            gradient = torch.full((4,), float(number)).to(model.weight.device)
            with watchdog.step(model, optimizer) as step:
                model.last.copy_(gradient)
                if (rank, fault) == (1, "memory"):
                    wait_until_blocked(0)
                    run_out_of_memory()
                if (rank, fault) == (0, "skip"):
                    step.skip()
                if (rank, fault) == (1, "stall"):
                    wait_until_blocked(0)
                    with watchdog.section("stuck", timeout=0.2):
                        hang()
                if fault == "dtype":
                    dist.all_reduce(ones(dtype=torch.int32 if rank else torch.float32))
                if (rank, fault) == (1, "order"):
                    check_sum(side)
                dist.all_reduce(gradient)
                assert gradient[0].item() == 2 * number or fault == "dtype"
                model.weight.grad = gradient
                optimizer.step()
            causes.append(step.cause)
            wanted = before if fault else ([2.0 * number] * 4, [1.0 * number] * 4)
            assert (model.weight.tolist(), model.last.tolist()) == wanted
            assert (model.weight.grad is None) == step.skipped
            optimizer.zero_grad()
        check_sum(side)
        check_sum(dist.new_group())
        torch.save(model.state_dict(), f"{rank}.pt")
        dist.destroy_process_group()
        return causes

    ranks = run(job, 2, limit=120)
    assert_healthy(ranks)
    assert ranks[0].value == ranks[1].value
    memory, skip, good, stall, dtype, order, last = ranks[0].value
    assert memory.startswith(
        "rank 1 raised OutOfMemoryError: tried to allocate 2 GiB at stepping.py"
    )
    assert skip == f"rank 0 called step.skip() at {at_line(job, 'step.skip()')}"
    assert [each.partition(":")[0] for each in (stall, dtype, order)] == [
        "StallError",
        "MismatchError",
        "DeadlockError",
    ]
    assert good is last is None


def test_calls_of_different_sizes_are_skipped_though_gloo_would_terminate(run_gloo):
    def job(rank):
        (model, optimizer), skipped = one_weight(), []
        for sizes in ((4, 4), (4, 400), (4, 4)):
            with watchdog.step(model, optimizer) as step:
                dist.all_reduce(ones(sizes[rank]))
            skipped.append(step.skipped)
            check_sum()
        return skipped

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[False, True, False]] * 2


def test_a_skip_may_come_while_large_messages_are_under_way(run_gloo):
    def job(rank):
        model, optimizer = one_weight()
        for _ in range(3):
            with watchdog.step(model, optimizer) as step:
                works = [dist.all_reduce(ones(2**21), async_op=True) for _ in range(3)]
                if rank == 1:
                    step.skip()
                works[-1].wait()
            assert step.skipped
            check_sum()

    assert_healthy(run_gloo(job, 2))


def test_a_skip_is_logged_and_posted_once_and_is_no_hang(run_gloo):
    def job(rank):
        model, optimizer = one_weight()
        with watchdog.step(model, optimizer):
            if rank == 1:
                raise MemoryError("token=hunter2hunter2")
            check_sum()
        wait_for_log("all ranks skip a step")
        assert watchdog.last_report() is None

    with Webhook() as webhook:
        ranks = run_gloo(job, enable={"webhook": webhook.url})
        assert webhook.events(1) == ["skip"]
    assert_healthy(ranks)
    log = "".join(rank.log for rank in ranks)
    assert log.count("all ranks skip a step: rank 1 raised MemoryError") == 1
    assert at_line(job, "raise Memory") in log
    assert "hunter2" not in log + str(webhook.posts)
    report = webhook.posts[0]["report"]
    assert (report["suspects"], report["ends_job"]) == ([1], False)
    assert not (run_gloo.folder / "reports").exists()


def test_a_rank_that_stalls_until_torchs_own_timeout_is_interrupted(run_gloo):
    def job(rank):
        model, optimizer = one_weight()
        meet("started")
        set_torchs_timeout(3)
        with watchdog.step(model, optimizer) as step:
            hang() if rank else check_sum()
        return step.cause

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    assert all(rank.value.startswith("StallError") for rank in ranks)


def test_calls_from_before_the_block_and_from_other_threads_are_left_alone(run_gloo):
    def job(rank):
        (model, optimizer), side, pair = one_weight(), dist.new_group(), dist.new_group([1, 2])
        background = threading.Thread(target=lambda: (check_sum(side), post(f"ended{rank}")))
        if rank == 0:
            background.start()
        else:
            wait_for("skipping")
            check_sum(pair)
        with watchdog.step(model, optimizer) as step:
            if rank == 0:
                post("skipping")
                step.skip()
            check_sum()
        if rank != 0:
            background.start()
        wait_for(f"ended{rank}")
        check_sum()
        return step.skipped

    ranks = run_gloo(job)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [True] * 3


def test_accumulation_scalers_and_closures_lose_only_the_skipped_block(run_gloo):
    def job(rank):
        def accumulate(numbers):
            model, skipped = replicated(gradient_as_bucket_view=True), []
            optimizer = torch.optim.AdamW(model.parameters())
            for at, number in enumerate(numbers):
                is_last = (at - len(skipped)) % 2 == 1
                with (
                    watchdog.step(model, optimizer) as step,
                    contextlib.nullcontext() if is_last else model.no_sync(),
                ):
                    model(batch(number)).square().mean().backward()
                    if number in (1, 3) and rank == 1:
                        step.skip()
                    if is_last:
                        optimizer.step()
                        optimizer.zero_grad()
                skipped += [number] * step.skipped
            return skipped, values_of(model, optimizer)

        def scale(numbers):
            model, skipped = replicated(find_unused_parameters=True), []
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            for number in numbers:
                with watchdog.step(model, optimizer) as step:
                    scaler.scale(model(batch(number)).square().mean()).backward()
                    if number == 3:
                        scaler.unscale_(optimizer)
                    if number in (1, 3) and rank == 1:
                        wait_until_blocked(0)
                        step.skip()
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                skipped += [number] * step.skipped
            return skipped, [values_of(model, optimizer), scaler.state_dict()]

        def through_closure(numbers, kind):
            model, skipped = replicated(), []
            optimizer = kind(model.parameters())
            for number in numbers:
                with watchdog.step(model, optimizer) as step:

                    def closure(number=number):
                        optimizer.zero_grad()
                        model(batch(number)).square().mean().backward()
                        if (number, rank) == (2, 0):
                            run_out_of_memory()
                        return torch.tensor(-1.0)

                    optimizer.step(closure)
                skipped += [number] * step.skipped
            return skipped, values_of(model)

        assert_same_without([1, 3], accumulate, steps=8)
        assert_same_without([1, 3], scale, steps=6)
        for kind in (torch.optim.Adam, torch.optim.LBFGS):
            assert_same_without([2], lambda numbers, kind=kind: through_closure(numbers, kind))

    assert_healthy(run_gloo(job, 2, limit=120))


def test_a_copy_lets_a_step_be_skipped_after_its_optimizer(run_gloo):
    def job(rank):
        def train(numbers):
            model, skipped = replicated(), []
            optimizer = torch.optim.AdamW(model.parameters())
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
            for number in numbers:
                with watchdog.step(model, optimizer, scheduler, keep_copy=True) as step:
                    plain_step(model, optimizer, number)
                    scheduler.step()
                    if number in (0, 3) and rank == 1:
                        run_out_of_memory()
                    check_sum()
                skipped += [number] * step.skipped
            return skipped, [values_of(model, optimizer), scheduler.get_last_lr()]

        assert_same_without([0, 3], train)

    assert_healthy(run_gloo(job, 2))


def test_a_copy_covers_a_moving_average_and_both_states_of_a_wrapped_optimizer(run_gloo):
    def job(rank):
        def train(numbers, keep_copy=True):
            model, average, skipped = layers(), layers(), []
            optimizer = Counting(torch.optim.AdamW(model.parameters()))
            for number in numbers:
                with watchdog.step(model, average, optimizer, keep_copy=keep_copy) as step:
                    with torch.no_grad():
                        average[0].weight.lerp_(model[0].weight, 0.5)
                    if keep_copy:
                        plain_step(model, optimizer, number)
                    if number == 2:
                        step.skip()
                skipped += [number] * step.skipped
            return skipped, values_of(model, optimizer.inner) + values_of(average) + [
                optimizer.state["count"]
            ]

        assert_same_without([2], train)
        with pytest.raises(RuntimeError, match="changed in place"):
            train([2], keep_copy=None)

    assert_healthy(run_gloo(job, 1))


def test_a_step_is_skipped_if_one_rank_leaves_out_its_optimizer(run_gloo):
    def job(rank):
        causes = []

        def train(numbers):
            model, steps = replicated(), {}
            optimizer = torch.optim.AdamW(model.parameters())
            for number in numbers:
                with watchdog.step(model, optimizer) as steps[number]:
                    optimizer.zero_grad()
                    model(batch(number)).square().mean().backward()
                    if (number, rank) == (2, 1):
                        continue
                    optimizer.step()
            causes.extend(each.cause for each in steps.values() if each.skipped)
            return [at for at, each in steps.items() if each.skipped], values_of(model, optimizer)

        assert_same_without([2], train)
        return causes

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    (cause,) = ranks[0].value
    assert cause.startswith("rank 1 raised MissedStepError")
    assert " at test_step.py:" in cause


def test_buckets_that_only_some_ranks_have_reordered_are_made_alike(run_gloo):
    def job(rank):
        model = nn.parallel.DistributedDataParallel(layers())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        rebuild = dist.Reducer._rebuild_buckets

        def only_answer_the_broadcasts(_reducer):
            dist.Reducer._rebuild_buckets = rebuild
            dist.broadcast(torch.zeros(len(list(model.parameters())) + 1, dtype=torch.int32), 0)
            dist.broadcast(torch.zeros(1, dtype=torch.int32), 0)
            wait_for("reordered")
            run_out_of_memory()

        with watchdog.step(model, optimizer) as step:
            model(batch(0)).sum().backward()
            model.module.register_forward_pre_hook(lambda *_: post("reordered"))
            model.forward_sync_buffers = model.broadcast_buffers = False
            dist.Reducer._rebuild_buckets = only_answer_the_broadcasts if rank else rebuild
            model(batch(1)).sum().backward()
        with watchdog.step(model, optimizer):
            plain_step(model, optimizer, 2)
        return step.skipped, [each.tolist() for each in model.parameters()]

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    assert ranks[0].value == ranks[1].value
    assert ranks[0].value[0]


@pytest.mark.parametrize("fault", ["bug", "after the optimizer", "killed"])
def test_a_fault_that_cannot_be_skipped_ends_the_job_with_its_own_report(run_gloo, fault):
    def job(rank):
        model, optimizer = one_weight()
        for number in range(3):
            with watchdog.step(model, optimizer, skip_on=(MemoryError, watchdog.StallError)):
                if (number, rank) == (0, 1):
                    with watchdog.section("an earlier fault", timeout=0.1):
                        hang()
                if (number, rank, fault) == (1, 1, "bug"):
                    raise KeyError("label")
                if (number, rank, fault) == (1, 1, "killed"):
                    os.kill(os.getpid(), signal.SIGKILL)
                model.weight.grad = ones()
                optimizer.step()
                if (number, rank) == (1, 1):
                    raise MemoryError

    waiter, culprit = run_gloo(job, 2)
    cause = "lost" if fault == "killed" else "crashed"
    assert_verdict([waiter], "PeerError", cause=cause, suspects=[1], group="watchdog.step")
    assert culprit.error == {"bug": "KeyError", "after the optimizer": "MemoryError"}.get(fault)
    assert ("keep_copy=True" in culprit.log) == (fault == "after the optimizer")


def test_a_caught_exception_lets_the_job_go_on_only_if_all_ranks_had_one(run_gloo):
    def job(rank):
        model, optimizer = one_weight()
        for number in range(4):
            with contextlib.suppress(KeyError), watchdog.step(model, optimizer):
                if number == 0 or (number, rank) == (2, 1):
                    raise KeyError("label")
                check_sum()
                post(f"step{number}")

    ranks = run_gloo(job, 2)
    assert [rank.error for rank in ranks] == ["RuntimeError"] * 2
    assert all("cannot take the same steps" in rank.message for rank in ranks)
    assert [each.stem for each in run_gloo.folder.glob("step*.event")] == ["step1"]


def test_too_many_skips_raise_the_last_cause_on_all_ranks(run_gloo):
    def job(rank):
        (model, optimizer), seen = one_weight(), []
        for period, limits in ((1, {"max_consecutive": 2}), (2, {"max_share": 0.05})):
            try:
                for number in range(1, 20):
                    with watchdog.step(model, optimizer, **limits):
                        if number % period == 0 and rank == 1:
                            run_out_of_memory()
                        check_sum()
            except (torch.OutOfMemoryError, watchdog.PeerError) as error:
                seen.append([number, type(error).__name__, "2 GiB" in str(error)])
        return seen

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    assert ranks[0].value == [[3, "PeerError", True], [6, "PeerError", True]]
    assert ranks[1].value == [[3, "OutOfMemoryError", True], [6, "OutOfMemoryError", True]]
    assert "3 steps in a row were skipped" in ranks[0].log
    assert "6 of the last 9 steps were skipped" in ranks[0].log


def test_a_rank_without_the_watchdog_lets_steps_commit_but_not_skip(run_gloo):
    def job(rank):
        model, optimizer = one_weight()
        with watchdog.step(model, optimizer):
            check_sum()
        if rank == 1:
            watchdog.disable()
        with watchdog.step(model, optimizer) as step:
            check_sum()
        with pytest.raises(RuntimeError) as raised, watchdog.step(model, optimizer) as step:
            step.skip()
        meet()
        return str(raised.value)

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    assert "the watchdog is off, only warns or cannot be reached on rank 1" in ranks[0].value
    assert "while the watchdog is on" in ranks[1].value


def test_a_process_without_a_group_skips_and_frees_the_steps_activations(run_gloo):
    def job(rank):
        model = layers()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        earlier = model(torch.ones(4, 8)).sum()
        with watchdog.step(model, optimizer) as step:
            inputs = torch.ones(4, 8)
            saved, loss = weakref.ref(inputs), model(inputs).sum()
            del inputs
            torch.empty(2**60, dtype=torch.uint8)
        return step.skipped, saved() is None, loss.requires_grad, earlier.requires_grad

    (rank,) = run_gloo(job, 1, init=None)
    assert rank.value == [True, True, False, True]


def test_what_cannot_be_made_safe_is_refused_with_the_reason(run_gloo):
    def job(rank):
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

        def refuses(words, model, body=plain_step, error=RuntimeError, **options):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            with (
                pytest.raises(error, match=words),
                watchdog.step(model, optimizer, **options) as it,
            ):
                body(model, optimizer) if body is plain_step else body(model, optimizer, it)

        def step_in_backward(model, optimizer, _step):
            model[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
            model(batch(0)).sum().backward()

        def change_and_skip(model, _optimizer, step):
            nn.init.ones_(model[0].weight)
            step.skip()

        def skip_late(model, optimizer, step):
            plain_step(model, optimizer)
            step.skip()

        compressed = replicated()
        compressed.register_comm_hook(power.PowerSGDState(None), power.powerSGD_hook)
        refuses("static_graph", replicated(static_graph=True))
        refuses("PowerSGDState", compressed)
        refuses("inside backward", layers(), step_in_backward)
        refuses("changed in place", layers(), change_and_skip)
        refuses("after the optimizer", layers(), skip_late)
        refuses("nested", layers(), lambda *parts: watchdog.step(*parts[:2]).__enter__())
        refuses("skip_on must be", layers(), error=TypeError, skip_on="OutOfMemoryError")
        refuses("max_share", layers(), error=ValueError, max_share=20)
        with pytest.raises(TypeError, match="one torch Optimizer"), watchdog.step(layers()):
            pass

        model = replicated()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with watchdog.step(model, optimizer), model.no_sync():
            model(batch(0)).sum().backward()
        with watchdog.step(model, optimizer) as step:
            step.skip()
        with pytest.raises(RuntimeError, match="differ between the ranks"):
            optimizer.step()

        watchdog.enable(adapter="basic")
        refuses("the basic adapter", layers())

    assert_healthy(run_gloo(job, 1))


@pytest.mark.parametrize("left_out", [0, 1])
def test_a_step_is_skipped_if_one_rank_runs_only_some_optimizers(run_gloo, left_out):
    def job(rank):
        def train(numbers):
            model, skipped = replicated(), []
            weights = list(model.parameters())
            optimizers = torch.optim.AdamW(weights[:4]), torch.optim.SGD(weights[4:], 0.1)
            for number in numbers:
                with watchdog.step(model, optimizers) as step:
                    model(batch(number)).square().mean().backward()
                    for at, optimizer in enumerate(optimizers):
                        # In step 3, all ranks leave the same one out, which is no fault.
                        if at != left_out or ((number, rank) != (2, 1) and number != 3):
                            optimizer.step()
                    model.zero_grad()
                skipped += [number] * step.skipped
            return skipped, values_of(model, *optimizers)

        assert_same_without([2], train)

    assert_healthy(run_gloo(job, 2))


def test_gradients_that_were_zeros_before_a_skipped_block_are_zeros_after_it(run_gloo):
    def job(rank):
        def train(numbers):
            model, skipped = layers(), []
            optimizer = torch.optim.AdamW(model.parameters())
            for number in numbers:
                with watchdog.step(model, optimizer) as step:
                    # Later steps leave the last layers out, whose momentum must still move them.
                    model[: 2 if number else None](batch(number)).square().mean().backward()
                    if number == 2:
                        model[0].zero_grad()
                    if number in (1, 2):
                        step.skip()
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
                assert not any(each.grad.any() for each in model.parameters())
                skipped += [number] * step.skipped
            return skipped, values_of(model, optimizer)

        assert_same_without([1, 2], train)

    assert_healthy(run_gloo(job, 1))


def test_gradients_are_none_on_all_ranks_if_one_has_seen_the_block_remove_them(run_gloo):
    def job(rank):
        model = replicated()
        optimizer = torch.optim.AdamW(model.parameters())
        for number in range(2):
            with watchdog.step(model, optimizer) as step:
                if (number, rank) == (1, 1):
                    wait_for("removed")
                    step.skip()
                optimizer.zero_grad()
                post("removed" if number else "begun")
                model(batch(number)).square().mean().backward()
            optimizer.step()
        assert all(each.grad is None for each in model.parameters())

    assert_healthy(run_gloo(job, 2))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs the table of handlers")
def test_a_rank_that_has_no_memory_for_the_first_copies_skips_without_running_the_block(run_gloo):
    def job(rank):
        class Large:
            fails, load_state_dict = False, len

            def state_dict(self):
                return {"copy": torch.empty(2**60 if self.fails else 1, dtype=torch.uint8)}

        large, ran, causes = Large(), [], []

        def train(numbers):
            model, steps = replicated(), {}
            optimizer = torch.optim.AdamW(model.parameters())
            for number in numbers:
                large.fails = (number, rank) == (2, 1)
                with watchdog.step(model, optimizer, large) as steps[number]:
                    ran.append(number)
                    plain_step(model, optimizer, number)
            causes.extend(each.cause for each in steps.values() if each.skipped)
            return [at for at, each in steps.items() if each.skipped], values_of(model, optimizer)

        tracer = sys.gettrace()
        assert_same_without([2], train)
        assert sys.gettrace() is tracer
        assert rank == 0 or 2 not in ran
        large.fails = True
        with pytest.raises(RuntimeError, match="allocate"), contextlib.ExitStack() as stack:
            stack.enter_context(watchdog.step(*one_weight(), large))
        return causes

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    assert [each[:26] for each in ranks[0].value] == ["rank 1 raised RuntimeError"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs the table of handlers")
def test_only_a_handler_inside_the_block_keeps_a_deadlock_from_being_skipped(run_gloo):
    def job(rank):
        def catch(action):
            try:
                return action()
            except RuntimeError:
                return "caught"

        def block(call, late_call):
            with watchdog.step(model, optimizer) as step:
                if rank == 1:
                    wait_until_blocked(0)
                    time.sleep(1)  # The waits must begin far apart.
                late_call() if rank else call()
            return step.cause

        def other_group():
            check_sum(side)

        (model, optimizer), side = one_weight(), dist.new_group()
        check_sum(side)
        first = catch(lambda: block(check_sum, other_group))
        meet("skipped")
        set_torchs_timeout(6)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6), side)
        began = time.monotonic()
        block(lambda: catch(check_sum), other_group)
        return first, time.monotonic() - began

    ranks = run_gloo(job, 2)
    assert all(rank.value[0].startswith("DeadlockError") for rank in ranks)
    assert ranks[0].value[1] > 3


def test_a_failed_backend_that_is_slow_to_drain_is_freed_later(run_gloo):
    def job(rank):
        def workers():
            """Gives no count while a new thread may have yet to run and name itself."""
            unnamed = f"({Path('/proc/self/comm').read_text().strip()}) R"
            with contextlib.suppress(OSError):  # A thread has ended meanwhile.
                stats = [each.read_text() for each in Path("/proc/self/task").glob("*/stat")]
                if sum(unnamed in each for each in stats) <= 1:  # The caller is one such thread.
                    return sum("gloo" in each for each in stats)

        (model, optimizer), side, resume = one_weight(), dist.new_group(), threading.Event()
        check_sum(side)
        before = wait_until(workers)
        with watchdog.step(model, optimizer) as step:
            if rank == 1:
                wait_for("chained")
            future = dist.all_reduce(ones(), group=side, async_op=True).get_future()
            if rank == 0:
                future.then(lambda _: (post("busy"), resume.wait()))
                post("chained")
                check_sum(side)
            wait_for("busy")
            wait_until_blocked(0)
            step.skip()
        del future
        assert rank == 1 or wait_until(workers) > before
        resume.set()
        wait_until(lambda: workers() == before)
        check_sum(side)

    assert_healthy(run_gloo(job, 2))
