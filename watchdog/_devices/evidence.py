"""Defines what the sources of evidence return."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

Severity = Literal["note", "disruption", "fault"]


class Evidence(NamedTuple):
    """Has the fields of HostEvidence in csrc/core/model/evidence.h."""

    kind: str
    severity: Severity
    device: str
    text: str


# Each `watch_` function notes a device's state, and returns a Read that reports changes since.
Read = Callable[[], Iterable[Evidence]]
