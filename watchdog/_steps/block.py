"""Runs one block of watchdog.step(): commits it before the optimizer, or skips it."""

from __future__ import annotations

import inspect
import threading
import zlib
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _native as native
from .._hooks.patches import Patches
from .._inspect import catching
from .._inspect.exceptions import describe
from .._report import parse_report
from .._rescue.steps import count_afresh, note_block
from .._session import is_verdict, logger, session
from .._session.errors import DeadlockError, HangError, error_from
from .._torch import private
from . import aliases, graphs, repair
from .accumulation import accumulation
from .agreement import WINDOW, Agreement, MissedStepError, is_curable, of_this_world
from .bypass import Bypass
from .parts import IN_BACKWARD, Parts, key_of, refusal, refuse_unsafe_watchdog
from .saved import Saved

_Call = tuple[tuple[Any, ...], dict[str, Any]]
_Error = TypeVar("_Error", bound=BaseException)
_NO_OPTIMIZER = 2**64 - 1  # A rank that has run none leaves this out, however many it has.


class Rules(NamedTuple):
    skip_on: tuple[type[Exception], ...] | None
    keep_copy: bool | None
    max_consecutive: int
    max_share: float

    def skips(self, error: BaseException) -> bool:
        if isinstance(error, HangError) and not is_curable(error):
            return False
        return self.covers(type(error)) or (
            self.covers(torch.OutOfMemoryError) and _is_out_of_host_memory(error)
        )

    def covers(self, kind: type[BaseException]) -> bool:
        default = torch.OutOfMemoryError, HangError
        return issubclass(kind, default if self.skip_on is None else self.skip_on)


def _is_out_of_host_memory(error: BaseException) -> bool:
    is_torchs = isinstance(error, RuntimeError) and private.HOST_ALLOCATOR in str(error)
    return is_torchs or isinstance(error, MemoryError)


def _is_echo(error: BaseException) -> bool:
    """Returns whether this error only makes the rank leave a step that another rank has doomed."""
    return isinstance(error, HangError) and bool(error.report) and not is_verdict(error.report)


class _LeaveStep(BaseException):
    """Leaves a block. This is no Exception, so that the block's own handlers let it pass."""


class Block:
    def __init__(self, parts: Parts, rules: Rules, agreement: Agreement, caller: FrameType) -> None:
        self._parts, self._rules, self._agreement = parts, rules, agreement
        self._entry, self._thread = (caller, caller.f_lasti), threading.get_ident()
        self._is_leaving = False  # The step is to be skipped, even if the block swallows that.
        self._is_committed = False
        self._yet_to_run = set(map(key_of, parts.optimizers))
        self._not_offered = set(self._yet_to_run)  # No GradScaler has decided on these either.
        self._has_stepped = False  # An optimizer has been called, or a GradScaler decides on that.
        self._first_node = private.next_node_number()
        self._had_rebuilt = list(map(private.has_rebuilt_buckets, parts.replicated))
        self._saved = Saved(parts)
        self._unsaved: tuple[Exception, Bypass] | None = None
        try:
            self._saved.copy_at_start(with_weights=bool(rules.keep_copy))
        except Exception as error:
            statement = catching.WithStatement(*self._entry)
            # A generator that contextlib has made a context manager must get as far as its yield.
            is_generator = caller.f_code.co_flags & inspect.CO_GENERATOR
            if not rules.skips(error) or is_generator or not statement.is_real():
                raise
            self._is_leaving = True
            self._unsaved = _raised_at(caller, error), Bypass(statement, _LeaveStep())

    def as_handler(self) -> catching.OwnBlock:
        skips = not self._is_committed and self._rules.covers(DeadlockError)
        return catching.OwnBlock(catching.WithStatement(*self._entry), skips)

    def watched_aliases(self) -> aliases.Aliases | None:
        return None if self._is_committed else self._saved.aliases

    def skip(self) -> NoReturn:
        if self._is_committed:
            raise RuntimeError(
                "step.skip() came after the optimizer had run. Call it earlier, or pass "
                "keep_copy=True to watchdog.step()"
            )
        self._is_leaving = True
        raise _LeaveStep

    def before_optimizer(self, optimizer: Optimizer, call: _Call) -> _Call | None:
        if not self._is_committed and private.is_inside_backward():
            raise refusal(IN_BACKWARD)
        if threading.get_ident() != self._thread:
            # In on_hang, torch's get_state_dict() runs an optimizer that has no state yet.
            if not self._is_committed and key_of(optimizer) in self._yet_to_run:
                self._saved.copy_optimizer(optimizer)
            return None
        self._has_stepped, key = True, key_of(optimizer)
        is_last = self._yet_to_run == {key} or self._rules.keep_copy is False
        changed = None if self._is_committed else self._prepare(optimizer, call, is_last)
        self._yet_to_run.discard(key)
        self._not_offered.discard(key)
        note_block(is_half_done=bool(self._not_offered))
        return changed

    def _prepare(self, optimizer: Optimizer, call: _Call, is_last: bool) -> _Call | None:
        """Commits the step, or sees to it that this optimizer's run can be undone."""
        arguments, keywords = call
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
        is_clear = not callable(closure) or _calls_closure_first(optimizer)
        if self._rules.keep_copy or not is_last or not is_clear:
            self._saved.copy_optimizer(optimizer)
            self._await_calls()
        elif callable(closure):
            arguments = arguments if "closure" in keywords else arguments[:1]
            return arguments, {**keywords, "closure": self._committing(closure)}
        else:
            self._commit()
        return None

    def before_scaler(self, scaler: torch.amp.GradScaler) -> None:
        self._has_stepped = True
        self._saved.copy_scaler(scaler)

    def after_scaler_step(self, optimizer: Optimizer) -> None:
        self._not_offered.discard(key_of(optimizer))
        if not self._not_offered:
            note_block(is_half_done=False)

    def _left_out(self) -> int:
        """Has a bit for each optimizer that has not run by the block's end."""
        if not self._has_stepped:
            return _NO_OPTIMIZER
        keys = enumerate(map(key_of, self._parts.optimizers))
        return sum(1 << at for at, key in keys if key in self._not_offered) % _NO_OPTIMIZER

    def _committing(self, closure: Callable[[], object]) -> Callable[[], object]:
        def call_and_commit() -> object:
            loss = closure()
            self._commit()
            return loss

        return call_and_commit

    @session.shield
    def _await_calls(self) -> None:
        if self._is_leaving or not self._agreement.await_calls():
            self.skip()

    @session.shield
    def _commit(self, left_out: int = 0) -> None:
        if self._is_committed:
            return
        _refuse_calls_beyond_repair()
        if self._is_leaving or not self._agreement.commit(left_out):
            self.skip()
        self._is_committed = True

    def end(self, error: BaseException | None, caller: FrameType) -> str | None:
        """Returns the cause if the step is skipped. Otherwise `error` is left to propagate."""
        global _open
        _open = None
        try:
            if self._unsaved:
                return self._skip_unsaved(error, caller, *self._unsaved)
            if error is not None:
                return self._skip(error, caller) if self._may_skip(error) else None
            try:
                if not self._is_committed:
                    self._commit(self._left_out())
            except (_LeaveStep, HangError, MissedStepError) as raised:
                if not self._may_skip(raised):
                    raise
                return self._skip(_raised_at(caller, raised), caller)
            self._agreement.finish(skipped=False)
            accumulation.finish(self._parts)
            note_block(is_half_done=False)
            return None
        finally:
            native.close_step()

    def _skip_unsaved(
        self, error: BaseException | None, caller: FrameType, cause: Exception, bypass: Bypass
    ) -> str:
        """Skips a step whose first copies have failed, provided that none of its block has run."""
        bypass.end()
        self._unsaved = None
        if error is not bypass.error or not self._may_skip(cause):
            raise cause from None
        return self._skip(cause, caller)

    def _may_skip(self, error: BaseException) -> bool:
        if self._is_committed:
            if self._rules.skips(error):
                logger.error(
                    "watchdog: this step cannot be skipped, because its optimizer has begun to "
                    "run. With keep_copy=True, watchdog.step() could undo that"
                )
            return False
        if self._agreement.broken or not session.is_running():
            if isinstance(error, _LeaveStep):
                raise RuntimeError("watchdog: the step cannot be skipped on all ranks") from None
            return False
        if isinstance(error, HangError) and not _is_echo(error):
            return self._rules.skips(error)
        # Torch and other libraries wrap our error in their own, or fail again as they unwind.
        is_consequence = isinstance(error, Exception) and native.was_step_interrupted()
        is_ours = isinstance(error, _LeaveStep | HangError | MissedStepError)
        return is_ours or self._rules.skips(error) or is_consequence

    def _skip(self, error: BaseException, caller: FrameType) -> str:
        _refuse_calls_beyond_repair()
        if reason := self._saved.why_beyond_restoring():
            raise refusal(reason)
        description = describe(error)
        description["type"] = "" if isinstance(error, _LeaveStep) else description["type"]
        outcome = self._agreement.skip(description, self._rules.skips)
        self._agreement.broken = "this rank has failed to recover from a skipped step"
        graphs.release(error, caller, self._first_node)
        self._recover(outcome.nonce)
        self._agreement.broken = ""
        self._agreement.finish(skipped=True)
        if excess := self._excess():
            logger.error("watchdog: %s, so the last cause is raised", excess)
            is_own = self._rules.skips(error) and not _is_echo(error)
            raise error if is_own else error_from(outcome.report)
        return parse_report(outcome.report).message

    def _recover(self, nonce: int) -> None:
        """DDP reorders its buckets after a broadcast, which a fault can end on some ranks only. The
        ranks would then add up different parameters' gradients, so they reorder them once more."""
        replicated = self._parts.replicated
        fingerprints = list(map(_fingerprint_of, replicated, self._had_rebuilt))
        repair.drain()
        # Only the ranks that came as far as zero_grad() have seen whether it removes gradients.
        lets_go = self._saved.has_let_gradients_go()
        of_gradients = {"id": 0, "hash": lets_go, "members": self._agreement.size}
        self._saved.restore()
        self._saved.restore_gradients(keeps_zeros=not lets_go)
        count_afresh()  # An optimizer may have run on some ranks only, and has been undone.
        accumulation.skip(self._parts, self._saved.keeps_gradients)
        repair.replace_backends(nonce)
        unequal = self._agreement.confirm([of_gradients, *fingerprints])
        if of_gradients["id"] in unequal:
            self._saved.restore_gradients(keeps_zeros=False)
        for model, fingerprint in zip(replicated, fingerprints, strict=True):
            if fingerprint["id"] in unequal:
                private.rebuild_buckets_afresh(model)
            if model.find_unused_parameters and not private.has_synced(model):
                private.mark_as_used(model, self._saved.accumulating)

    def _excess(self) -> str:
        if (count := self._agreement.skips_in_a_row) > self._rules.max_consecutive:
            return f"{count} steps in a row were skipped"
        if (count := sum(self._agreement.skips)) > self._rules.max_share * WINDOW:
            return f"{count} of the last {len(self._agreement.skips)} steps were skipped"
        return ""


def _raised_at(caller: FrameType, error: _Error) -> _Error:
    """Adds the job's line, which a cause must name, to a traceback that ends in this package."""
    trace = TracebackType(error.__traceback__, caller, caller.f_lasti, caller.f_lineno)
    return error.with_traceback(trace)


def _fingerprint_of(model: DistributedDataParallel, had_rebuilt: bool) -> dict[str, int]:
    group = model.process_group
    shapes = [tuple(each.shape) for each in model.parameters()]
    identity = repr((private.ranks_in_world(group), shapes))
    has_just_rebuilt = private.has_rebuilt_buckets(model) and not had_rebuilt
    return {"id": zlib.crc32(identity.encode()), "hash": has_just_rebuilt, "members": group.size()}


def _calls_closure_first(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer is known to change nothing until its closure has returned."""
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    return is_torchs and not isinstance(optimizer, torch.optim.LBFGS)


def _refuse_calls_beyond_repair() -> None:
    if label := native.group_beyond_repair():
        raise refusal(
            f"it makes calls on {label} through a CUDA graph or outside the default group's ranks, "
            "which cannot be repaired"
        )


_open: Block | None = None
_is_installed = False


def begin(
    patches: Patches, given: tuple[object, ...], rules: tuple[Any, ...], caller: FrameType
) -> Block:
    global _open
    if _open is not None:
        raise RuntimeError("watchdog.step() cannot be nested")
    refuse_unsafe_watchdog()
    parts, agreement = Parts(given), of_this_world()
    parts.refuse_unsafe_use()
    if (key := tuple(map(id, (*parts.roots, *parts.optimizers)))) not in agreement.checked:
        parts.refuse_unsafe_parts()
        agreement.checked.add(key)
    if not _is_installed:
        _install(patches)
    agreement.rejoin()
    # DDP would do this in its next forward pass, where a fault could end it on some ranks only.
    for model in parts.replicated:
        private.rebuild_buckets(model)
    agreement.open()
    try:
        _open = Block(parts, Rules(*rules), agreement, caller)
    except BaseException:
        native.close_step()
        raise
    return _open


def _install(patches: Patches) -> None:
    global _is_installed
    _is_installed = True
    patches.on_undo(lambda: globals().update(_is_installed=False))
    hook = torch.compiler.disable(_before_optimizer)  # type: ignore[no-untyped-call]
    patches.on_undo(register_optimizer_step_pre_hook(hook).remove)
    hook = torch.compiler.disable(_after_optimizer)  # type: ignore[no-untyped-call]
    patches.on_undo(register_optimizer_step_post_hook(hook).remove)
    patches.before(*private.USE_SCALER, _before_scaler)
    patches.wrap(torch.amp.GradScaler, "step", _step_with_scaler)
    aliases.install(patches, lambda: block.watched_aliases() if (block := _open) else None)
    catching.find_own_block = lambda: block.as_handler() if (block := _open) else None
    # DDP sets a flag there once its buckets have changed, and must get as far as that.
    session.shield(private.BEFORE_DDP_FORWARD.get())


def _before_optimizer(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> _Call | None:
    call = _open.before_optimizer(optimizer, (arguments, keywords)) if _open else None
    accumulation.before_optimizer(optimizer, has_closure=call is not None)
    return call


def _after_optimizer(optimizer: Optimizer, *_: object) -> None:
    accumulation.after_optimizer(optimizer)


def _before_scaler(scaler: torch.amp.GradScaler) -> None:
    if _open is not None:
        _open.before_scaler(scaler)


def _step_with_scaler(
    original: Callable[..., Any], scaler: object, optimizer: Any, *arguments: Any, **keywords: Any
) -> Any:
    result = original(scaler, optimizer, *arguments, **keywords)
    if isinstance(optimizer, Optimizer):
        accumulation.after_optimizer(optimizer)
        if _open is not None:
            _open.after_scaler_step(optimizer)
    return result
