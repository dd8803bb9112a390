"""Draws the ranks' last calls against time, by the coordinator's clock."""

import math
from collections.abc import Iterator

from ..phrases import ranks_phrase
from ..schema import RankSummary, Report, TimedStep
from .folding import is_suspect
from .markup import Markup, legend, tag

_MOST_ROWS = 12
_WIDTH = 1190
_LABELS = 150
_TAIL = 130
_ROW = 30
_BAR = 20
_LETTER = 6.5
# Times are clamped to this, since a damaged report may hold one too large for a float.
_FURTHEST = 1 << 55


def time_axis(report: Report) -> Markup:
    """Returns nothing for a report without times, such as one from `explain`."""
    rows = [each for each in report["parties"] if each.get("timeline")][:_MOST_ROWS]
    if not rows:
        return Markup()
    scale = _Scale([call for row in rows for call in row["timeline"]])
    height = len(rows) * _ROW
    drawing = tag(
        "svg",
        scale.grid(height),
        (_row(row, at * _ROW, scale, is_suspect(row, report)) for at, row in enumerate(rows)),
        viewBox=f"0 0 {_WIDTH} {height + 22}",
        class_="axis",
        role="img",
        aria_label="The ranks' last calls against time",
    )
    key = legend(
        "0 is the last time that a call began or ended. Point at a call for its line.",
        ended="call",
        unlike="waiting for a later rank",
        stuck="unfinished",
    )
    return tag("div", tag("div", drawing, class_="scroll"), key)


class _Scale:
    """Gives the calls most of the width, and squeezes the hang after them into the rest."""

    def __init__(self, calls: list[TimedStep]) -> None:
        times = [_start_of(call) for call in calls]
        times += [call["ended"] for call in calls if call["ended"] is not None]
        self._last = max(map(_bounded, times))
        self._span = max(self._last - min(map(_bounded, times)), 1000)

    def x(self, time: int | None) -> float:
        """Returns the horizontal position of a time. None stands for the time of the report."""
        if time is None:
            return _WIDTH
        before = min(max(self._last - _bounded(time), 0), self._span)
        return round(_WIDTH - _TAIL - (_WIDTH - _TAIL - _LABELS) * before / self._span, 1)

    def grid(self, height: int) -> Iterator[Markup]:
        unit = 10 ** math.floor(math.log10(self._span / 8))
        step = next(unit * it for it in (1, 2, 5, 10) if unit * it * 8 >= self._span)
        for before in range(0, self._span + 1, step):
            x = self.x(self._last - before)
            yield tag("line", x1=x, x2=x, y1=0, y2=height + 4, class_=None if before else "zero")
            yield tag("text", f"-{_duration(before)}" if before else "0", x=x, y=height + 17)
        label = f"… report: +{_duration(max(-self._last, 0))}"
        yield tag("text", label, x=_WIDTH, y=height + 17, class_="end")


def _row(summary: RankSummary, y: int, scale: _Scale, suspect: bool) -> Markup:
    name = ranks_phrase(summary["ranks"], most_runs=2)
    label = tag("text", name, x=0, y=y + 19, class_="name")
    bars = (_bar(call, y + (_ROW - _BAR) // 2, scale) for call in summary["timeline"])
    return tag("g", label, bars, class_="suspect" if suspect else None)


def _bar(call: TimedStep, y: int, scale: _Scale) -> Markup:
    def box(left: float, right: float, kind: str) -> Markup:
        return tag(
            "rect", x=left, y=y, width=max(round(right - left, 1), 2), height=_BAR, class_=kind
        )

    start, end = scale.x(_start_of(call)), scale.x(call["ended"])
    length = _duration(_bounded((call["ended"] or 0) - _start_of(call)))
    about = f"{call['call']} #{call['seq']}, group {call['group']}, {call['site'] or 'no line'}"
    about += f": unfinished for {length}" if call["ended"] is None else f": {length}"
    parts = [box(start, end, "unfinished" if call["ended"] is None else "ended")]
    if call["waited_for"] is not None:
        about += f", waiting for rank {call['waited_for']}"
        parts.append(box(scale.x(call["waited_from"]), scale.x(call["waited_until"]), "waiting"))
    if end - start > _LETTER * len(call["op"]):
        parts.append(tag("text", call["op"], x=round((start + end) / 2, 1), y=y + 14))
    return tag("g", tag("title", about), parts)


def _start_of(call: TimedStep) -> int:
    return call["issued"] if call["arrived"] is None else call["arrived"]


def _bounded(time: int) -> int:
    return min(max(time, -_FURTHEST), _FURTHEST)


def _duration(micros: int) -> str:
    return f"{micros / 1000:.3g} ms" if micros < 999_500 else f"{micros / 1e6:.4g} s"
