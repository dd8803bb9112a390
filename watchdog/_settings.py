"""The settings: an argument beats its variable, which beats the default."""

from __future__ import annotations

import math
import numbers
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

PREFIX = "COLLECTIVE_WATCHDOG"
Duration = float | timedelta
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Settings:
    timeout: float  # seconds; infinite: keep to torch's deadlines
    timeout_scope: str
    warn_after: float
    action: str
    report_dir: str
    on_hang: Callable[..., object] | None
    on_hang_timeout: float
    prometheus: bool
    adapter: str
    nccl_profiler: bool

    @property
    def raises(self) -> bool:
        return self.action == "raise"


def read_settings(**arguments: Any) -> Settings:
    """An argument that is None or missing counts as not given."""

    def choose(name: str, check: Callable[[str, Any], _Value], default: _Value) -> _Value:
        if arguments.get(name) is not None:
            return check(name, arguments[name])
        variable = f"{PREFIX}_{name.upper()}"
        text = os.environ.get(variable, "").strip()
        return check(variable, _Text(text)) if text else default

    on_hang = arguments.get("on_hang")
    if on_hang is not None and not callable(on_hang):
        raise TypeError(f"on_hang must be callable, not {on_hang!r}")
    return Settings(
        timeout=choose("timeout", seconds, math.inf),
        timeout_scope=choose("timeout_scope", _one_of("default", "all"), "default"),
        warn_after=choose("warn_after", seconds, 30.0),
        action=choose("action", _one_of("raise", "warn"), "raise"),
        report_dir=choose("report_dir", _folder, "") or _default_folder(),
        on_hang=on_hang,
        on_hang_timeout=choose("on_hang_timeout", _finite_seconds, 60.0),
        prometheus=choose("prometheus", _switch, False),
        adapter=choose("adapter", _check_adapter, "auto"),
        nccl_profiler=choose("nccl_profiler", _switch, False),
    )


def adapter_from_variable() -> str:
    variable = f"{PREFIX}_ADAPTER"
    return _check_adapter(variable, _Text(os.environ.get(variable, "").strip() or "auto"))


def is_switched_off() -> bool:
    text = os.environ.get(PREFIX, "").strip()
    return bool(text) and not _switch(PREFIX, _Text(text))


class _Text(str):
    """The value of a variable, which unlike an argument has to be parsed."""


def seconds(name: str, value: object) -> float:
    wanted = f"{name} must be a positive number of seconds"
    if isinstance(value, _Text):
        try:
            number = float(value)
        except ValueError:
            raise ValueError(f"{wanted}, not {value!r}") from None
    elif isinstance(value, timedelta):
        number = value.total_seconds()
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
    else:
        raise TypeError(f"{wanted} or a timedelta, not {value!r}")
    if not number > 0:
        raise ValueError(f"{wanted}, not {value!r}")
    return number


def _finite_seconds(name: str, value: object) -> float:
    number = seconds(name, value)
    if number > 1e9:
        raise ValueError(f"{name} must be finite, or a stuck callback would be a hang of its own")
    return number


def _one_of(*choices: str) -> Callable[[str, object], str]:
    def check(name: str, value: object) -> str:
        word = value.lower() if isinstance(value, _Text) else value
        if word not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        return str(word)

    return check


_check_adapter = _one_of("auto", "native", "basic")


def _switch(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    if not isinstance(value, _Text):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    if value.lower() not in ("0", "1", "false", "true", "off", "on", "no", "yes"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return value.lower() in ("1", "true", "on", "yes")


def _folder(name: str, value: object) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a path, not {value!r}")
    path = os.fsdecode(value)
    if not path or "\0" in path:
        raise ValueError(f"{name} must be a path, not {value!r}")
    path = os.path.abspath(os.path.expanduser(path))  # The job may change its folder later.
    if os.path.exists(path) and not os.path.isdir(path):
        raise ValueError(f"{name} must be a folder, but {path} is a file")
    return path


def _default_folder() -> str:
    try:
        parent = tempfile.gettempdir()
    except OSError:  # No folder is writable. That must not stop the job.
        parent = "/tmp"
    return os.path.join(parent, f"collective-watchdog-{os.geteuid()}")
