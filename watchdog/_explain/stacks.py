"""Tells from a Python stack whether its thread is in a call of torch.distributed."""

from __future__ import annotations

import re

from .._build import load_core
from .._torch.flight_recorder import Frame, Stack, op_family
from .model import LooseWait

_C10D = "/torch/distributed/distributed_c10d.py"
# Each of these functions of torch's waits natively for the given op, or for an unknown one.
_NATIVE_WAITS = {
    "_engine_run_backward": "all_reduce",
    "_distributed_broadcast_coalesced": "broadcast",
    "_sync_params_and_buffers": "broadcast",
    "_verify_param_shape_across_processes": "",
    "_pre_forward": "",
    "wait_tensor": "",
    "trigger_wait": "",
}
_NAMES_A_GROUP = re.compile(r"group|mesh|\bpg\b|_pg\b|\*\*", re.IGNORECASE)
_HANDLER = re.compile(r"sig_?term|on_term|sig(nal)?_?handler|(handle|on)_sig", re.IGNORECASE)
_INNER_BRACKETS = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
# These ops take this many arguments before their group, and all others take two.
_BEFORE_GROUP = {"barrier": 0, "reduce": 3, "gather": 3, "scatter": 3, "reduce_scatter": 3}


def wait_in(stack: Stack) -> LooseWait | None:
    """Returns the collective or transfer that torch's frames in this stack are in, if any."""
    in_c10d = [frame.function for frame in stack if frame.file.endswith(_C10D)]
    for set_up in ("init_process_group", "new_group"):
        if set_up in in_c10d:
            return LooseWait(set_up, stack, seems_default=set_up == "init_process_group")
    if stack and stack[0].file.endswith(_C10D) and (op := op_family(stack[0].function.lstrip("i"))):
        return LooseWait(op, stack, _seems_default(stack) and not _may_pass_group(op, stack))
    for frame in stack[:2]:
        if "/torch/" in frame.file and frame.function in _NATIVE_WAITS:
            return LooseWait(_NATIVE_WAITS[frame.function], stack, _seems_default(stack))
    return None


def is_in_signal_handler(stack: Stack) -> bool:
    """Guesses from function names whether the stack is in a signal handler, as for SIGTERM."""
    return any(_HANDLER.search(frame.function) for frame in stack)


def place_of(stack: Stack) -> str:
    """Describes the innermost line of the user's code, as in "in a DataLoader at train.py:12"."""
    if (frame := next((it for it in stack if it.is_users), stack[0] if stack else None)) is None:
        return ""
    is_loading = any(it.file.endswith("/utils/data/dataloader.py") for it in stack)
    return "in a DataLoader " * is_loading + f"at {frame.file.rpartition('/')[2]}:{frame.line}"


def seems_to_await_device(stack: Stack) -> bool:
    """Guesses whether the thread waits for its GPU, which is where an NCCL hang blocks it."""
    return bool(stack and load_core().seems_to_wait_for_device(stack[0].function, stack[0].text))


def likely_wait_in(stack: Stack) -> LooseWait | None:
    """Returns the call that the stack waits in, also counting a source line with `.wait(`."""
    if (wait := wait_in(stack)) is not None or not stack:
        return wait
    line = stack[0]
    # A `.wait(` here is taken for a Work's, as a thread's or a process's would add a Python frame.
    if ".wait(" in line.text and (line.is_users or "-packages/" in line.file):
        return LooseWait("", stack, seems_default=False)
    return None


def _seems_default(stack: Stack) -> bool:
    """Guesses from the calling line whether a collective is on the default group."""
    caller = next((it for it in stack if not _only_passes_on(it)), None)
    if caller is None or "/torch/distributed/" in caller.file:
        return False
    is_whole = bool(caller.text) and caller.text.count("(") == caller.text.count(")")
    return is_whole and not _NAMES_A_GROUP.search(caller.text)


def _may_pass_group(op: str, stack: Stack) -> bool:
    """Returns whether the caller's line may pass a group as a positional argument."""
    caller = next(it for it in stack if not _only_passes_on(it))
    arguments = caller.text[caller.text.rfind(op) :].partition("(")[2]
    while (flat := _INNER_BRACKETS.sub("", arguments)) != arguments:
        arguments = flat
    given = [it for it in arguments.partition(")")[0].split(",") if it.strip() and "=" not in it]
    return len(given) > _BEFORE_GROUP.get(op, 2) or any(it.lstrip()[0] == "*" for it in given)


def _only_passes_on(frame: Frame) -> bool:
    is_torchs = "/torch/" in frame.file and not frame.is_users
    passes = frame.file.endswith((_C10D, "/c10d_logger.py", "/distributed/utils.py"))
    return passes or (is_torchs and "/torch/distributed/" not in frame.file)
