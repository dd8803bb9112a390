"""Watches coalescing blocks, CUDA graphs, raw handles and time estimates on NCCL."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import ProcessGroup

from .. import _native as native
from .._report import Report
from .._session import session
from .._torch import private
from . import shrink
from .patches import Patches, harmless

# We keep a CUDAGraph's collectives in this attribute. A graph captured while the watchdog was off
# lacks it, and one captured under cuda_graphs=False has None.
_PLAN = "_collective_watchdog_plan"
_NO_CALLS = False


def install(patches: Patches) -> None:
    if private.COALESCING:
        patches.after(*private.START_COALESCING, _start_coalescing)
        patches.wrap(*private.END_COALESCING, _end_coalescing)
    if private.GRAPHS:
        patches.wrap(*private.BEGIN_CAPTURE, _capture_begin)
        for end in private.END_CAPTURE:
            patches.before(*end, _capture_end)
        patches.wrap(*private.REPLAY, _replay)
    if private.RAW_HANDLES:
        for name in private.COMMUNICATOR_HANDLES:
            if isinstance(name.get(), property):
                patches.replace(*name, _watch_property)
            else:
                patches.wrap(*name, _communicator_handle)
        for name in private.GRAPH_HANDLES:
            patches.before(*name, _graph_handle)
    shrink.install(patches)
    if private.ESTIMATES:
        patches.after(*private.START_ESTIMATE, lambda _: native.set_estimating(True))
        patches.before(*private.END_ESTIMATE, lambda _: native.set_estimating(False))


@contextlib.contextmanager
def unstuck_stream(report: Report) -> Iterator[None]:
    """Makes this thread use the job's GPU, through a stream that waits for no collective."""
    device = native.device()
    if device < 0:
        yield
        return
    torch.cuda.set_device(device)
    # Sends and receives have no collective number that we could wait for.
    if report.group is not None and report.seq is not None and report.op not in ("send", "recv"):
        native.await_stuck_call(report.group, report.seq)
    stream = torch.cuda.ExternalStream(native.spare_stream(device), device)  # type: ignore[no-untyped-call]
    with torch.cuda.stream(stream):
        yield
        stream.synchronize()


def _start_coalescing(group: ProcessGroup) -> None:
    if not sys.is_finalizing():  # Torch cannot hand us a group once Python has stopped importing.
        native.open_block(group)


def _end_coalescing(
    original: Callable[..., Any], group: ProcessGroup, /, *rest: Any, **named: Any
) -> Any:
    end = functools.partial(original, group, *rest, **named)
    return end() if sys.is_finalizing() else native.close_block(group, end)


def _communicator_handle(original: Callable[..., Any], backend: object, /) -> Any:
    """Stops comparing the group's calls, because the raw handle allows calls that we never see."""
    with harmless("a communicator's handle"):
        if (group := private.group_of(backend)) is not None:
            native.lose_count(group)
    return original(backend)


def _watch_property(original: Any) -> property:
    return property(functools.partial(_communicator_handle, original.fget), original.fset)


def _graph_handle(graph: object) -> None:
    """Stops comparing the graph's groups, because the raw handle allows replays that we never
    see."""
    if (plan := getattr(graph, _PLAN, None)) is not _NO_CALLS:
        native.lose_count_in_graph(plan)


def _capture_begin(original: Callable[..., Any], graph: object, /, *rest: Any, **named: Any) -> Any:
    is_left_alone = session.settings is not None and not session.settings.cuda_graphs
    watches = native.is_running() and torch.distributed.is_initialized() and not is_left_alone
    if watches:
        with harmless("a graph capture"):
            native.prepare_capture()
    result = original(graph, *rest, **named)
    setattr(graph, _PLAN, None if is_left_alone else _NO_CALLS)
    if watches:
        with harmless("a graph capture"):
            native.begin_capture()
    return result


def _capture_end(graph: object) -> None:
    watches = native.is_running() and torch.distributed.is_initialized()
    if watches and (plan := native.end_capture()) is not None:
        setattr(graph, _PLAN, plan)


def _replay(original: Callable[..., Any], graph: object, /) -> None:
    if (plan := getattr(graph, _PLAN, None)) is _NO_CALLS:
        original(graph)
    else:
        native.replay(plan, functools.partial(original, graph))
