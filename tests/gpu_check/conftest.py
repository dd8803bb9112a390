import functools
import statistics

import pytest


@pytest.fixture
def run_pair(run_nccl):
    """Runs a job on two ranks."""
    return functools.partial(run_nccl, ranks=2, limit=50)


@pytest.fixture
def seen(record_property):
    """Takes the last cell of the check's row."""
    return functools.partial(record_property, "seen")


@pytest.fixture
def seen_cost(seen):
    """Fills that cell from pairs of times, without and with the watchdog."""

    def word(pairs, unit, each, digits):
        plain = statistics.median(without for without, _ in pairs)
        added = sorted(watched - without for without, watched in pairs)
        middle, least, most = (
            f"{it:+.{digits}f}" for it in (statistics.median(added), added[0], added[-1])
        )
        seen(
            f"{middle} {unit} a {each} ({least} to {most} in {len(pairs)} rounds), "
            f"on {plain:.1f} {unit} without"
        )

    return word
