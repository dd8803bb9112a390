"""Holds measured figures, and prints them as a table."""

from dataclasses import dataclass, field
from typing import Any

from .stats import Estimate


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | None = None  # If nothing was measured, this is None and `note` says why.
    low: float | None = None
    high: float | None = None
    unit: str = ""
    target: float | None = None  # A value above this misses the target.
    note: str = ""

    @property
    def outcome(self) -> str:
        if self.target is None:
            return ""
        if self.value is None:
            return "not measured"
        excess = self.value - self.target
        words = "met" if excess <= 0 else f"MISSED by {number(excess)} {self.unit}".rstrip()
        if self.low is not None and self.high is not None and self.low <= self.target < self.high:
            return f"{words}, within noise"
        return words


@dataclass
class Findings:
    """The results of one benchmark. `details` holds the samples behind the figures."""

    figures: list[Figure] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    # A failure is wrong behaviour. A missed target is not one.
    failures: list[str] = field(default_factory=list)
    markdown: str = ""  # A part whose figures need other columns has its own table here.

    def add(
        self,
        name: str,
        value: Estimate | float,
        unit: str = "",
        target: float | None = None,
        note: str = "",
    ) -> None:
        estimate = value if isinstance(value, Estimate) else Estimate(value)
        self.figures.append(Figure(name, *estimate, unit, target, note))

    def omit(self, name: str, why: str) -> None:
        self.figures.append(Figure(name, note=why))

    def extend(self, other: "Findings") -> None:
        self.figures += other.figures
        self.details |= other.details
        self.failures += other.failures


def table(parts: dict[str, Findings]) -> str:
    rows = [("part", "figure", "value", "95% interval", "target", "")]
    for part, findings in parts.items():
        rows += [(part, *_cells(figure)) for figure in findings.figures]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    failures = [f"FAILED {part}: {why}" for part in parts for why in parts[part].failures]
    own = [f"\n{findings.markdown}\n" for findings in parts.values() if findings.markdown]
    return "\n".join((lines if len(rows) > 1 else []) + own + failures)


def _cells(figure: Figure) -> tuple[str, str, str, str, str]:
    value = "-" if figure.value is None else f"{number(figure.value)} {figure.unit}"
    interval = ""
    if figure.low is not None and figure.high is not None:
        interval = f"{number(figure.low)} to {number(figure.high)}"
    target = "" if figure.target is None else f"<= {number(figure.target)} {figure.unit}"
    remarks = "; ".join(filter(None, [figure.outcome, figure.note]))
    return figure.name, value, interval, target, remarks


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
