"""Runs a part in an interpreter of its own, which imports torch once and forks the ranks."""

import importlib
import os
from typing import Any

from .figures import Findings
from .options import Options
from .processes import ChildFailed, in_new_interpreter

DEFAULT = (
    *("calls", "hooks", "declared", "steps", "footprint", "latency", "backlog", "scale"),
    *("recovery", "restarts"),
)
ALL = (*DEFAULT, "slow", "causes", "killed", "soak", "explain")
_LIMIT = 1800  # A part may take this many seconds.
# Each of these would change what "default settings" means.
_SETTINGS = (
    "COLLECTIVE_WATCHDOG",
    "COLLECTIVE_WATCHDOG_ACTION",
    "COLLECTIVE_WATCHDOG_ADAPTER",
    "COLLECTIVE_WATCHDOG_NCCL_PROFILER",
    "COLLECTIVE_WATCHDOG_PROMETHEUS",
    "COLLECTIVE_WATCHDOG_TIMEOUT",
    "COLLECTIVE_WATCHDOG_WARN_AFTER",
    "COLLECTIVE_WATCHDOG_WEBHOOK",
)


def forget_settings() -> None:
    for name in _SETTINGS:
        os.environ.pop(name, None)


def prepare() -> dict[str, Any]:
    """Builds the extension if need be, so that no part pays for that. Returns the versions."""
    return in_new_interpreter(versions, limit=_LIMIT)


def versions() -> dict[str, Any]:
    import torch

    from watchdog._build import load_native

    load_native()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {"torch": str(torch.__version__), "cuda": torch.version.cuda, "gpus": gpus}


def run(part: str, options: Options) -> Findings:
    limit = _LIMIT + (options.minutes * 60 if part == "soak" else 0)
    try:
        return in_new_interpreter(_measure, part, options, limit=limit)
    except ChildFailed as error:
        return Findings(failures=[str(error)])


def _measure(part: str, options: Options) -> Findings:
    findings: Findings = importlib.import_module(f"{__package__}.{part}").measure(options)
    return findings
