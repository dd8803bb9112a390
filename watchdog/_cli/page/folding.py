"""The report's parties also differ by stack, which a table or a graph does not show."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from ..schema import Party, Report


def is_suspect(party: Party, report: Report) -> bool:
    return not set(party["ranks"]).isdisjoint(report["suspects"])


def fold(report: Report, looks: Callable[[Party], Hashable]) -> list[Party]:
    """Joins the parties that look alike, but never a suspect with the others."""
    alike: dict[Hashable, list[Party]] = {}
    for party in report["parties"]:
        alike.setdefault((is_suspect(party, report), looks(party)), []).append(party)
    return [joined(parties) for parties in alike.values()]


def joined(parties: list[Party]) -> Party:
    party = parties[0].copy()
    party["ranks"] = sorted(rank for each in parties for rank in each["ranks"])
    party["waits_for"] = sorted({rank for each in parties for rank in each["waits_for"]})
    return party
