"""Makes `dcp.save` work inside `on_hang`, when the job's own groups cannot be used."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import ModuleType
from typing import Any

import wrapt

from .._hooks.patches import Patches
from .._report import Report
from .._session import report_missing
from .._torch import private
from . import steps
from .group import NotSaved, Rescue

# On the thread that runs on_hang, `_own.rescue` holds the state of that run.
_own = threading.local()


def switch(is_on: bool) -> None:
    """Turns on the hooks that dcp.save needs inside on_hang. Other jobs pay nothing for them."""
    steps.switch(is_on)
    if is_on:
        _hook_once_imported()


@contextlib.contextmanager
def rescuing(report: Report, began: float, limit: float) -> Iterator[None]:
    """Redirects this thread's `dcp.save` to ours inside the block. A save stops waiting for other
    ranks about `limit` seconds after the monotonic time `began`."""
    _own.rescue = rescue = Rescue(report, began, limit)
    try:
        with steps.uncounted(), contextlib.suppress(NotSaved):  # The save has logged its reason.
            yield
    finally:
        del _own.rescue
        rescue.leave()


@functools.cache
def _hook_once_imported() -> None:
    wrapt.register_post_import_hook(_hook, private.DCP_SAVER)


def _hook(saver: ModuleType) -> None:
    """Patches dcp.save with no undo, as its module may be imported at any time, even in on_hang."""
    feature, save, hand_overs = private.dcp_names(saver)
    report_missing([(name, feature.cost) for name in feature.missing])
    if feature:
        patches = Patches()
        patches.wrap(*save, _save)
        for hand_over in hand_overs:
            patches.wrap(*hand_over, _save_at_once)


def _save(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not hasattr(_own, "rescue"):
        return original(*arguments, **keywords)
    from .save import save

    return save(_own.rescue, **inspect.signature(original).bind(*arguments, **keywords).arguments)


def _save_at_once(
    original: Callable[..., Any], executor: object, staged: Any, /, **options: Any
) -> Any:
    """Makes `dcp.async_save` save on this thread, as the rescue ends when on_hang returns."""
    if not hasattr(_own, "rescue"):
        return original(executor, staged, **options)
    from torch.distributed.checkpoint.state_dict_saver import save

    saved: Future[object] = Future()
    saved.set_result(save(staged.result() if isinstance(staged, Future) else staged, **options))
    return saved
