"""Turns all the parts on and off, in order."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from types import ModuleType

import torch

from . import _communicator, _errors, _host, _job, _known_code, _metrics, _state, _torch_private
from ._hooks import (
    cuda,
    exceptions,
    exits,
    groups,
    horovod,
    models,
    nccl_profiler,
    progress,
    saves,
    secrets,
    shutdown,
    store,
)
from ._hooks.patches import Patches
from ._settings import Settings

_patches = Patches()


def switch_on(native: ModuleType, settings: Settings) -> None:
    if _state.native is None:
        native.learn_interpreter(_library_folders())
        _metrics.expect_causes(name for name, _ in native.causes())
        _state.native, _state.become_rank = native, _become_rank
        _known_code.tell_extension()
        exits.register()
    if _state.settings is not None and _state.settings.adapter != settings.adapter:
        switch_off()
    _prepare_adapter(settings.adapter)
    if settings.adapter == "basic" and settings.on_hang is not None:
        _state.logger.error(
            "watchdog: on_hang MAY NOT RUN in this job: under the basic adapter, torch's own "
            "timeout ends a stall first unless you give a shorter `timeout`, and tensors may hold "
            'wrong values though the report is not tainted. Pass adapter="native" to make this '
            "an error."
        )
    was_running = _state.is_running()
    _state.last_report()  # Keeps the report of an extension that has failed.
    _start(settings)
    _state.settings = settings
    _host.set_signal_handler(settings.raises)
    if not _patches:
        secrets.install(_patches)
        groups.install(_patches)
        shutdown.install(_patches)
        exits.install(_patches)
        exceptions.install(_patches)
        progress.install(_patches)
        saves.install(_patches)
        store.install(_patches)
        horovod.install(_patches)
        if settings.adapter == "native":
            models.install(_patches)
            cuda.install(_patches)
    if not was_running:
        groups.watch_existing()
        _communicator.watch_all()


def switch_off() -> None:
    _state.last_report()
    _state.settings = None
    _patches.undo()
    groups.forget()
    _communicator.unwatch_all()
    nccl_profiler.switch(False)
    if _state.basic is not None:
        _state.native.catch_gloo_crashes(False)
    _stop_basic()
    _state.native.stop()
    _host.set_signal_handler(False)


@functools.cache
def _prepare_adapter(name: str) -> None:
    if name == "native":
        _state.native.use_error_classes(_errors)
        _state.report_missing(_state.native.missing_torch_names() + _torch_private.missing_names())
    else:
        _state.report_missing(_torch_private.missing_for_basic())


def _stop_basic() -> None:
    if _state.basic is not None and _state.basic.pid == os.getpid():
        _state.basic.stop()
    _state.basic = None


def _start(settings: Settings) -> None:
    rank = os.environ.get("RANK", "")
    if not _state.is_running():
        _stop_basic()
    _state.native.start(
        _host,
        _host.main_thread(),
        int(rank) if rank.isascii() and rank.isdigit() and len(rank) < 7 else 0,
        settings.timeout,
        settings.warn_after,
        settings.on_hang_timeout if settings.on_hang else 0,
        settings.action,
        settings.timeout_scope == "all",
        os.fsencode(settings.report_dir),
        settings.adapter == "native",
        _sender_of(settings),
        os.fsencode(_job.job_id()),
        _job.is_under_torchrun(),
    )
    nccl_profiler.switch(settings.nccl_profiler)
    if settings.adapter == "basic":
        from ._basic import BasicAdapter

        _state.basic = _state.basic or BasicAdapter()
        _state.native.catch_gloo_crashes(settings.raises)


def _sender_of(settings: Settings) -> tuple[str, list[bytes], list[bytes]] | None:
    """The webhook's URL, and the command and the environment of the program that posts to it."""
    if not settings.webhook:
        return None
    if not sys.executable or getattr(sys, "frozen", False):
        _state.logger.error("watchdog: the webhook is off, because it needs a Python to start")
        return None
    _state.native.note_variable("webhook", settings.webhook)
    program = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_webhook.py")
    options = ["--redact"] if settings.webhook_redact else []
    command = [os.fsencode(each) for each in (sys.executable, "-I", "-S", program, *options)]
    return settings.webhook, command, [b"=".join(each) for each in os.environb.items()]


def _become_rank() -> None:
    """A forked child is a rank only if it makes a group: most are DataLoader workers."""
    if _state.settings is not None and not _state.is_running() and not _state.native.has_faulted():
        _start(_state.settings)
    if _state.settings is not None:
        exits.watch_child_process(_patches)


def _library_folders() -> list[bytes]:
    folders = [sysconfig.get_path("stdlib"), os.path.dirname(os.__file__)]
    folders += [os.path.dirname(path) for path in (torch.__file__, __file__)]
    return [os.fsencode(each) for each in {*folders, *map(os.path.realpath, folders)}]
