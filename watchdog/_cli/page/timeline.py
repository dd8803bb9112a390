"""Ranks against sequence numbers, in the group of the stuck call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ..phrases import counted, ranks_phrase
from ..schema import Party, Report, Step
from .folding import fold, is_suspect
from .markup import Markup, note, tag

_MOST_COLUMNS = 7
_OPEN_ROWS = 8
_TRANSFERS = ("send", "recv")


def timeline(report: Report) -> Markup:
    table = _Table(report)
    parties = fold(report, lambda party: (party["detail"], repr(party["history"])))
    parts = [table.render(parties[:_OPEN_ROWS])]
    if rest := parties[_OPEN_ROWS:]:
        count = counted(sum(len(party["ranks"]) for party in rest), "more rank")
        parts.append(tag("details", tag("summary", count), table.render(rest)))
    if not table.columns:
        return tag("div", parts, note("No collective was recorded in the stuck group."))
    legend = tag(
        "p",
        tag("span", "suspect", class_="key fault"),
        tag("span", "differs", class_="key unlike"),
        tag("span", "stuck", class_="key stuck"),
        "Ranks in the same state share a row, which shows the calls of the first.",
        class_="note",
    )
    return tag("div", parts, legend)


class _Table:
    def __init__(self, report: Report) -> None:
        self._report = report
        # Sends and receives are numbered apart from the collectives that the columns count.
        self._stuck = None if report["op"] in _TRANSFERS else report["seq"]
        self._diverged = report["diverged_at"]
        self._votes: dict[int, Counter[tuple[str, str | None]]] = {}
        for party in report["parties"]:
            for step in party["history"]:
                votes = self._votes.setdefault(step["seq"], Counter())
                votes[step["call"], step["site"]] += len(party["ranks"])
        marked = {seq for seq in (self._stuck, self._diverged) if seq is not None}
        recent = sorted(self._votes.keys() - marked)[len(marked) - _MOST_COLUMNS :]
        self.columns = sorted({*recent, *marked})

    def render(self, parties: list[Party]) -> Markup:
        head = tag("tr", tag("td"), map(self._heading, self._with_gaps()), tag("th", "now"))
        return tag("div", tag("table", head, map(self._row, parties)), class_="scroll")

    def _with_gaps(self) -> Iterator[int | None]:
        for at, seq in enumerate(self.columns):
            if at > 0 and seq > self.columns[at - 1] + 1:
                yield None
            yield seq

    def _heading(self, seq: int | None) -> Markup:
        if seq is None:
            return tag("th", "…")
        mark = "first divergence" if seq == self._diverged else "stuck here"
        if seq in (self._stuck, self._diverged):
            return tag("th", f"#{seq}", tag("small", mark), class_="marked")
        return tag("th", f"#{seq}")

    def _row(self, party: Party) -> Markup:
        suspect = is_suspect(party, self._report)
        size = len(party["ranks"])
        name = tag(
            "th",
            ranks_phrase(party["ranks"], most_runs=3),
            tag("small", counted(size, "rank") if size > 1 else party["host"] or ""),
            class_="suspect" if suspect else None,
            title=ranks_phrase(party["ranks"], most_runs=200),
            scope="row",
        )
        steps = {step["seq"]: step for step in party["history"]}
        cells = (self._cell(party, steps, seq, suspect) for seq in self._with_gaps())
        return tag("tr", name, cells, tag("td", party["detail"], class_="now"))

    def _cell(self, party: Party, steps: dict[int, Step], seq: int | None, suspect: bool) -> Markup:
        if seq is None:
            return tag("td")
        step = steps.get(seq)
        if step is not None:
            kind = "call"
            if seq == self._stuck:
                kind = "call fault" if suspect else "call stuck"
            elif (step["call"], step["site"]) != self._votes[seq].most_common(1)[0][0]:
                kind = "call unlike"
            site = tag("small", step["site"] or "")
            return tag("td", step["op"], site, class_=kind, title=step["call"])
        if seq == self._stuck and suspect and max(steps, default=0) < seq:
            return tag("td", "not called" if steps else "no record", class_="call fault absent")
        if steps and seq < min(steps):
            return tag("td", "not kept", class_="call absent")
        return tag("td")
