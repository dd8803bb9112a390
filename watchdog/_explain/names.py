"""Finds ranks in the names of files. A dump holds its rank nowhere else."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from .model import MOST_RANKS

_NUMBER = re.compile(r"\d{1,30}")
_RANK = re.compile(r"(?<!local)(?<!local[_-])(?<!node[_-])rank[_=-]?(\d{1,7})(?!\d)", re.IGNORECASE)


def ranks_of_dumps(paths: Iterable[str]) -> dict[str, int]:
    """Guesses each dump's rank: the number after "rank", or the one that varies between names."""
    ranks: dict[str, int] = {}
    for family in _families(paths):
        numbers = _telling_numbers(family)
        if numbers is None and len(family) == 1:
            name = os.path.basename(family[0])
            numbers = [int(it) for it in _NUMBER.findall(name)[-1:] if int(it) < MOST_RANKS]
        ranks |= dict(zip(family, numbers or (), strict=False))
        ranks |= _stated(family)
    return ranks


def families_of_logs(paths: Iterable[str]) -> list[dict[str, int]]:
    """Groups logs whose names differ only in numbers, and maps each log to its likely rank."""
    families = []
    for family in _families(paths):
        numbers = _telling_numbers(family)
        if stated := _stated(family):
            families.append(stated)
        elif numbers and max(numbers) < 2 * len(numbers):
            families.append(dict(zip(family, numbers, strict=True)))
    return families


def family_of(path: str) -> str:
    """Returns the same text for names that differ only in their numbers."""
    return _NUMBER.sub("\0", path.removesuffix(".gz"))


def _families(paths: Iterable[str]) -> list[list[str]]:
    families = defaultdict(list)
    for path in paths:
        families[family_of(path)].append(path)
    return list(families.values())


def _stated(family: list[str]) -> dict[str, int]:
    """Finds "rank" and a number in each file's name, or else in the names of their folders."""
    in_names = {it: int(hits[-1]) for it in family if (hits := _RANK.findall(os.path.basename(it)))}
    in_paths = {it: int(hits[-1]) for it in family if (hits := _RANK.findall(it))}
    return in_names or (in_paths if len(set(in_paths.values())) > 1 else {})


def _telling_numbers(family: list[str]) -> list[int] | None:
    columns = zip(*(map(int, _NUMBER.findall(path)) for path in family), strict=False)
    telling = [it for it in columns if len(set(it)) > 1 and max(it) < MOST_RANKS]
    # Where names hold both a rank and a pid, the rank is the smaller number.
    return (
        list(min(reversed(telling), key=lambda it: (-len(set(it)), max(it)))) if telling else None
    )
