import pytest


@pytest.fixture(autouse=True)
def core(gloo):
    """A first build must not count towards a command's time limit."""
