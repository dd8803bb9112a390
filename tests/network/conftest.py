"""Jobs with one rank on each of several hosts."""

import shutil
import subprocess
from contextlib import ExitStack

import cluster
import pytest

from hosts import Hosts


@pytest.fixture
def places():
    """Makes that many hosts, and returns the argument of cluster.move_to for each."""
    with ExitStack() as cleanup:
        yield lambda count: cluster.prepare(cleanup.enter_context(Hosts(count)))


@pytest.fixture
def run_bare(run_gloo):
    """The job enables the watchdog and makes its group by itself."""
    return lambda job, *arguments, **keywords: run_gloo(
        job, *arguments, enable=None, init=None, **keywords
    )


@pytest.fixture
def firewall():
    probe = ["unshare", "--net", "nft", "add", "table", "ip", "test"]
    if not shutil.which("nft") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs root and `nft`, to drop some packets and not others")
