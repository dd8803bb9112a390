"""Turns all the parts on and off, in order."""

import os
import sys
import sysconfig

import torch

from .. import _native as native
from .. import _rescue
from .._adapters import communicator, horovod
from .._adapters.basic.adapter import BasicAdapter
from .._adapters.native import NativeAdapter
from .._base.frames import runs_without_gil
from .._devices.client import has_gpu_driver
from .._discovery import job
from .._hooks import exceptions, exits, garbage, groups, nccl_profiler, progress, saves, secrets
from .._hooks.patches import Patches
from .._inspect import known_code
from .._outputs import metrics
from .._session import logger, session
from .._session.adapter import Adapter
from .._session.settings import Settings
from . import host

_ADAPTERS: dict[str, type[Adapter]] = {"native": NativeAdapter, "basic": BasicAdapter}
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
patches = Patches()


def switch_on(settings: Settings) -> None:
    if session.native is None:
        if not native.learn_interpreter(_library_folders()):
            logger.warning(
                "watchdog: this Python's frames are not laid out as expected, so calls cost more, "
                "and stacks are missing for DataLoader workers and while a thread keeps the GIL"
            )
        if runs_without_gil() and job.speaks_for_job():
            logger.warning(
                "watchdog: Python runs without the GIL, so messages have fewer clues, a deadlock "
                "in a process with several threads only warns until its timeout, and the basic "
                "adapter sees no wait on Gloo"
            )
        metrics.expect_causes(name for name, _ in native.causes())
        session.native, session.become_rank = native, _become_rank
        known_code.tell_extension()
        exits.register()
    if session.settings is not None and session.settings.adapter != settings.adapter:
        switch_off()
    was_running = native.is_running()
    # This copies the extension's last report, which starting it again would lose.
    session.last_report()
    _start(settings)
    session.settings = settings
    host.set_signal_handler(settings.raises)
    if not patches:
        for part in (secrets, groups, exits, exceptions, progress, garbage, saves, horovod):
            part.install(patches)
        session.adapter.install(patches)
    _rescue.switch(settings.raises and settings.on_hang is not None)
    if not was_running:
        groups.watch_existing()
        communicator.watch_all()


def switch_off() -> None:
    session.last_report()  # We keep the extension's last report, which it forgets as it stops.
    session.settings = None
    patches.undo()
    _rescue.switch(False)
    groups.forget()
    communicator.unwatch_all()
    nccl_profiler.switch(False)
    native.catch_gloo_crashes(False)
    session.adapter.stop()
    session.adapter = Adapter()
    native.stop()
    host.set_signal_handler(False)


def _start(settings: Settings) -> None:
    given = os.environ.get("RANK", "")
    rank = int(given) if given.isascii() and given.isdigit() and len(given) < 7 else 0
    if not native.is_running():
        session.adapter.stop()
        session.adapter = _ADAPTERS[settings.adapter]()
    native.start(host, host.main_thread(), rank, _for_core(settings), _webhook_of(settings))
    nccl_profiler.switch(settings.nccl_profiler)
    session.adapter.configure(settings)


def _for_core(settings: Settings) -> dict[str, object]:
    """Returns the fields of Settings in csrc/core/model/settings.h."""
    return {
        "timeout": native.to_millis(settings.timeout),
        "warn_after": native.to_millis(settings.warn_after),
        "rescue_time": native.to_millis(settings.on_hang_timeout if settings.on_hang else 0),
        "raises": settings.raises,
        "exits": settings.action == "exit",
        "times_idle_waits": settings.timeout_scope == "all",
        "report_dir": os.fsencode(settings.report_dir),
        "intercepts": session.adapter.sees_every_call,
        "has_gpu_driver": has_gpu_driver(),
        "job_id": job.job_id(),
        "is_under_torchrun": job.is_under_torchrun(),
    }


def _webhook_of(settings: Settings) -> dict[str, object] | None:
    """Returns the webhook's URL, with the command and environment of the program that posts."""
    if not settings.webhook:
        return None
    if not sys.executable or getattr(sys, "frozen", False):
        logger.error("watchdog: the webhook is off, because it needs a Python to start")
        return None
    native.note_variable("webhook", settings.webhook)
    program = os.path.join(_PACKAGE, "_outputs", "webhook.py")
    options = ["--redact"] if settings.webhook_redact else []
    command = [os.fsencode(each) for each in (sys.executable, "-I", "-S", program, *options)]
    environment = [b"=".join(each) for each in os.environb.items()]
    return {"url": settings.webhook, "command": command, "environment": environment}


def _become_rank() -> None:
    """Starts the watchdog in a forked child that makes a group, and so is no DataLoader worker."""
    if session.settings is not None:
        if not native.is_running() and not native.has_faulted():
            _start(session.settings)
        exits.watch_child_process(patches)


def _library_folders() -> list[bytes]:
    folders = [sysconfig.get_path("stdlib"), os.path.dirname(os.__file__)]
    folders += [os.path.dirname(torch.__file__), _PACKAGE]
    return [os.fsencode(each) for each in {*folders, *map(os.path.realpath, folders)}]
