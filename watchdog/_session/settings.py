"""Reads the settings. An argument beats its variable, which beats the default."""

import math
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Annotated, Any, get_args

from .._base import durations
from .._base.folders import default_report_folder

PREFIX = "COLLECTIVE_WATCHDOG"
Duration = float | timedelta | str
_UNITS = {
    name: length
    for length, names in (
        (0.001, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"
_DURATION = re.compile(f"(?:{_DURATION_PART})+")


def adapter_from_variable() -> str:
    variable = f"{PREFIX}_ADAPTER"
    return _check_adapter(variable, _value_of(variable) or "auto")


def is_switched_off() -> bool:
    text = _value_of(PREFIX)
    return bool(text) and not _switch(PREFIX, text)


def unknown_variables() -> list[str]:
    """Returns a warning for each misspelt variable. Its value is left out, as it may be a
    secret."""
    names = {each.name for each in fields(Settings)} - {"on_hang"} | {"cache_dir", "native"}
    known = [f"_{name.upper()}" for name in sorted(names)]
    lines = []
    for variable in sorted(os.environ):
        rest = variable.removeprefix(PREFIX)
        if variable.upper().startswith(PREFIX) and rest not in ("", *known):
            import difflib

            (nearest,) = difflib.get_close_matches(variable[len(PREFIX) :].upper(), known, 1, 0)
            lines.append(f"{variable!a} is no setting, and is ignored. Is it {PREFIX}{nearest}?")
    return lines


def _value_of(variable: str) -> str:
    """Returns a variable without the quotes around it, which Docker's env files keep."""
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", os.environ.get(variable, "").strip()).strip()


def seconds(name: str, value: object) -> float:
    wanted = f"{name} must be a positive number of seconds"
    if isinstance(value, str):
        text = value.strip().lower()
        try:
            if _DURATION.fullmatch(text):
                parts = re.findall(_DURATION_PART, text)
                number = sum(float(count) * _UNITS[unit] for count, unit in parts)
            else:
                number = float(text)
        except (KeyError, ValueError):
            raise ValueError(f"{wanted}, or a time such as '90s' or '10m', not {value!r}") from None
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
        word = value.strip().lower() if isinstance(value, str) else value
        if word not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        return str(word)

    return check


_check_adapter = _one_of("auto", "native", "basic")


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, (int, str)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    word = str(value).strip().lower()
    if word not in ("0", "1", "false", "true", "off", "on", "no", "yes"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return word in ("1", "true", "on", "yes")


def _callback(name: str, value: object) -> object:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")
    return value


def _url(name: str, value: object) -> str:
    """Checks the webhook's URL, which may be empty. The URL is a secret, so no error quotes it."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not of type {type(value).__name__}")
    url = value.strip()
    if url and not re.fullmatch(r"(?i:https?)://(?![/?#:])[!-~]{1,8000}", url, re.ASCII):
        raise ValueError(
            f"{name} must be a URL that starts with http:// or https://, in ASCII, without spaces"
        )
    return url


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


@dataclass(frozen=True)
class Settings:
    """Each field is annotated with the function that checks it. Durations are in seconds."""

    timeout: Annotated[float, seconds] = math.inf  # An infinite timeout keeps torch's deadlines.
    timeout_scope: Annotated[str, _one_of("default", "all")] = "default"
    warn_after: Annotated[float, seconds] = durations.WARN_AFTER
    action: Annotated[str, _one_of("raise", "exit", "warn")] = "raise"
    report_dir: Annotated[str, _folder] = field(default_factory=default_report_folder)
    on_hang: Annotated[Callable[..., object] | None, _callback] = None
    on_hang_timeout: Annotated[float, _finite_seconds] = durations.ON_HANG_TIMEOUT
    prometheus: Annotated[bool, _switch] = False
    adapter: Annotated[str, _check_adapter] = "auto"
    nccl_profiler: Annotated[bool, _switch] = False
    cuda_graphs: Annotated[bool, _switch] = True
    webhook: Annotated[str, _url] = field(default="", repr=False)
    webhook_redact: Annotated[bool, _switch] = False

    @property
    def raises(self) -> bool:
        return self.action != "warn"


def read_settings(**arguments: Any) -> Settings:
    """Returns the checked settings. An argument that is None counts as not given."""
    given = {}
    for each in fields(Settings):
        name, (_, check) = each.name, get_args(each.type)
        variable = f"{PREFIX}_{name.upper()}"
        if arguments.get(name) is not None:
            given[name] = check(name, arguments[name])
        elif name != "on_hang" and (text := _value_of(variable)):
            given[name] = check(variable, text)
    return Settings(**given)
