"""Tells the other ranks how this process ends, and when it destroys its groups."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from torch.distributed import ProcessGroup

from .. import _native as native
from .._inspect.catching import will_raise_again
from .._inspect.exceptions import describe
from .._inspect.variables import note_last_frames
from .._session import errors, session
from .._torch import private
from . import printing, replicas
from .patches import Patches, caller_of_hook, harmless

# In a multiprocessing child, this is the exception that was being handled as it chose to exit.
_fatal: BaseException | None = None
_watched_children: set[int] = set()  # This has the pids of the children whose exit we watch.
# Once the script has ended, an exception no longer changes the exit code.
_has_script_ended = False
_EXIT_CODE = 75


def register() -> None:
    """Registers our exit hooks, once for each process. They do nothing while the watchdog is
    off."""
    atexit.register(_at_exit)
    # This hook runs before Python joins the job's threads, which may never end.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_before_joining_threads)  # type: ignore[attr-defined]


def install(patches: Patches) -> None:
    patches.wrap(sys, "excepthook", _excepthook)
    if private.SHUTDOWN:
        patches.wrap(*private.SHUT_DOWN_GROUP, _shut_down)


def watch_child_process(patches: Patches) -> None:
    """Hooks a multiprocessing child's exit, because no excepthook ever sees its exception."""
    if _is_child_process() and os.getpid() not in _watched_children:
        from multiprocessing.util import Finalize

        _watched_children.add(os.getpid())
        patches.wrap(sys, "exit", _exit)  # mp.spawn calls sys.exit while it handles the exception.
        # Newer Pythons run finalizers only after the `except` block, but all call print_exc in it.
        patches.on_undo(Finalize(None, _note_fatal, exitpriority=sys.maxsize).cancel)
        patches.wrap(traceback, "print_exc", _print_exc)
        patches.on_undo(_watched_children.clear)


def note_crash(error: BaseException) -> bool:
    """Tells the other ranks of a crash. Returns whether a report was printed for the error."""
    is_explained = False
    with harmless("an exit hook"):
        is_explained = session.adapter.explain(error)
        session.adapter.catch_up()
        printing.shorten_launchers_error()
        if not isinstance(error, errors.HangError):
            note_last_frames(list(traceback.walk_tb(error.__traceback__))[::-1])
        native.note_crash(describe(error, has_crashed=True))
    return is_explained


def _shut_down(original: Callable[..., Any], group: ProcessGroup) -> None:
    """Watches destroy_process_group, which can wait for other ranks."""
    regions: list[int] = []
    with harmless("destroy_process_group"):
        whole_world = private.destroys_whole_world(caller_of_hook())
        if whole_world:
            _note_clean_up()
            if _exception_in_flight() is None and not sys.is_finalizing():
                _compare_last_calls()
        regions = session.adapter.close(group, whole_world)
    try:
        session.adapter.shut_down(group, original, is_watched=bool(regions))
    finally:
        for region in regions:
            native.leave(region)


def _compare_last_calls() -> None:
    """Fails the rank if its last calls were mismatched, and yet the backend has completed them."""
    replicas.finish()
    if (report_json := native.compare_last_calls()) is None:
        return
    error = errors.error_from(report_json)
    if not _has_script_ended:
        raise error
    _fail_at_exit(error)


def _note_ignored(
    original: Callable[..., Any], is_too_late: Callable[[], bool], ignored: Any
) -> None:
    """Fails the rank after a mismatch in one of the job's exit hooks, whose errors Python drops.

    Python also calls this while it takes the modules apart, when no global may be read.
    """
    original(ignored)
    if not is_too_late() and isinstance(ignored.exc_value, errors.MismatchError):
        _fail_at_exit(ignored.exc_value)


def _fail_at_exit(error: BaseException) -> None:
    native.fail_at_exit()
    # A forked multiprocessing child ends through os._exit, and so runs none of C's exit hooks.
    Patches().replace(os, "_exit", lambda leave: functools.partial(_fail, leave, os.getpid()))
    note_crash(error)


def _fail(leave: Callable[[int], object], failed_pid: int, status: int) -> None:
    """Replaces an exit code of 0, except in a child that an exit hook has forked."""
    leave(_EXIT_CODE if status == 0 and os.getpid() == failed_pid else status)


def _note_clean_up() -> None:
    """Tells the others of the exception, if the job destroys its groups in a `finally` block.

    That is no crash yet, since a caller may catch the exception. The exit hooks report a real one.
    """
    error, trace = _exception_in_flight(), sys.exc_info()[2]
    if error is not None and trace is not None and will_raise_again(trace.tb_frame):
        session.adapter.explain(error)
        native.note_unwinding(describe(error, has_crashed=True))


def _exception_in_flight() -> BaseException | None:
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    return None if isinstance(error, (SystemExit, GeneratorExit)) else error


def _is_child_process() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _uncaught() -> BaseException | None:
    """Returns the error that is ending Python. Consoles and loggers call the excepthook too."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or hasattr(sys, "ps1") or sys.flags.inspect:
        return None
    trace = error.__traceback__
    return error if trace is None or trace.tb_frame.f_back is None else None


def _excepthook(
    original: Callable[..., Any],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    try:
        with printing.saying_once():
            original(kind, error, trace)
    finally:
        if error is _uncaught() and note_crash(error):
            raise SystemExit(_EXIT_CODE)  # Python exits with this code, after its exit hooks.


def _note_fatal() -> None:
    global _fatal
    _fatal = _exception_in_flight() or _fatal


def _exit(original: Callable[..., Any], code: object = None, /) -> None:
    if code and threading.current_thread() is threading.main_thread():
        _note_fatal()
    original(code)


def _print_exc(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    if sys._getframe(2).f_globals.get("__name__") != "multiprocessing.process":
        original(*arguments, **keywords)
        return
    _note_fatal()
    with printing.saying_once():
        original(*arguments, **keywords)


def _before_joining_threads() -> None:
    global _has_script_ended
    _has_script_ended = True
    if not native.is_running():
        return
    native.await_saves()
    if (error := _uncaught() or _fatal) is not None:
        note_crash(error)
        return
    note_last_frames(None)
    original = getattr(sys, "unraisablehook", None) or sys.__unraisablehook__
    sys.unraisablehook = functools.partial(_note_ignored, original, sys.is_finalizing)
    if _is_child_process():  # A forked multiprocessing child runs no atexit hooks.
        _note_exiting()
    else:
        # We compare now, because Python would ignore our error inside one of the job's exit hooks.
        with harmless("an exit hook"):
            _compare_last_calls()


def _note_exiting() -> None:
    with harmless("an exit hook"):
        session.adapter.catch_up()
        if _uncaught() is None and _fatal is None:
            _compare_last_calls()
    native.note_exiting()


def _at_exit() -> None:
    try:
        if native.is_running():
            _note_exiting()
    finally:
        session.adapter.stop()
        native.prepare_to_exit()
