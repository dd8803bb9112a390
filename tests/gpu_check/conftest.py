import functools

import pytest


@pytest.fixture
def run_pair(run_nccl):
    """Runs a job on two ranks."""
    return functools.partial(run_nccl, ranks=2, limit=50)


@pytest.fixture
def seen(record_property):
    """Takes the last cell of the check's row."""
    return functools.partial(record_property, "seen")
