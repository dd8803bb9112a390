"""Words for ranks and frames, as the native message has them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .._build import BuildError, load_core
from .schema import Frame


def ranks_phrase(ranks: Iterable[int], most_runs: int = 4) -> str:
    """Returns `rank 3`, `ranks 0-2, 5` or `ranks 0, 8, ..., 1016`."""
    ordered = sorted(ranks)
    try:
        return str(load_core().describe_ranks(ordered, most_runs))
    # `doctor` must run without the core, and a damaged report may hold any number as a rank.
    except (BuildError, TypeError):
        return f"ranks {listed([str(rank) for rank in ordered], most_runs)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def frame_phrase(frame: Frame, *, whole_path: bool = False) -> str:
    file = frame["file"] if whole_path else frame["file"].rpartition("/")[2]
    return f"{file}:{frame['line']} in {frame['function']}"
