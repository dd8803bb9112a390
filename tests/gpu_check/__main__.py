"""Checks the watchdog on this machine's GPUs, and prints a table for a bug report.

Without a GPU it runs over the stand-in. Further arguments go to pytest, such as -k mismatch.
"""

import argparse
import contextlib
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

# No check starts later. Each has at most a minute, so the whole ends within ten.
LAST_START = 8.5 * 60
# A check that skips with these words does not fail the command.
UNSUPPORTED = "unsupported even without the watchdog"


class Table:
    """A pytest plugin that prints a row of Markdown as each check ends."""

    def __init__(self, out, where, started):
        self.out, self.where, self.started = out, where, started
        self.results = []

    def row(self, *cells):
        cells = [" ".join(cell.replace("|", "/").split())[:200] for cell in cells]
        print("| {:52} | {:8} | {:7} | {} |".format(*cells), file=self.out, flush=True)

    def pytest_runtest_setup(self):
        if time.monotonic() - self.started > LAST_START:
            pytest.skip("out of time")

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        name, _, case = report.nodeid.partition("::test_")[2].removesuffix("]").partition("[")
        if report.passed:
            result, seen = "pass", dict(report.user_properties)["seen"]
        elif report.skipped:
            seen = report.longrepr[2].removeprefix("Skipped: ")
            result = "n/a" if seen.startswith(UNSUPPORTED) else "not run"
        else:
            result, seen = "FAIL", report.longrepr.reprcrash.message.partition("\n")[0]
        self.results.append(result)
        self.row(f"{name.replace('_', ' ')} {case}", self.where, result, seen)


def describe_machine(gpus):
    import torch

    from harness import Backend

    backend = "nccl2" if Backend("nccl").is_nccl2 else "ProcessGroupNCCL"
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    devices = "No GPU: nothing below was measured on one"
    if gpus:
        shared = ", shared by two ranks" if gpus == 1 else ""
        devices = f"{gpus} x {torch.cuda.get_device_name(0)}{shared}"
    return (
        f"{devices}. torch {torch.__version__} ({backend}), CUDA {torch.version.cuda}, "
        f"NCCL {nccl}, Python {platform.python_version()}, {platform.machine()}."
    )


def main():
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "gpu-check", help="a folder")
    options, for_pytest = parser.parse_known_args()
    import torch

    from harness.launch import STANDIN
    from watchdog._build import BuildError, load_native

    gpus = torch.cuda.device_count()
    if not gpus and not str(torch.version.cuda).startswith("13."):
        sys.exit("There is no GPU, and the stand-in for one needs a CUDA 13 build of torch.")
    if not gpus:
        subprocess.run([sys.executable, ROOT / "tests/standin/build.py", STANDIN], check=True)
    try:
        load_native()
    except BuildError as error:
        sys.exit(str(error))

    options.logs.mkdir(parents=True, exist_ok=True)
    log = options.logs / "checks.log"
    arguments = [str(HERE), "-o", "python_files=check_*.py", "--basetemp", options.logs / "jobs"]
    arguments += ["--gpu"] * bool(gpus) + for_pytest
    # A copy of stdout, because pytest takes the original while a check runs.
    with os.fdopen(os.dup(1), "w") as out, log.open("w") as file, contextlib.redirect_stdout(file):
        print(f"{describe_machine(gpus)}\n", file=out)
        table = Table(out, "GPU" if gpus else "stand-in", started)
        table.row("Check", "On", "Result", "Seen")
        table.row("-" * 52, "-" * 8, "-" * 7, "----")
        code = pytest.main(list(map(str, arguments)), plugins=[table])
    passed, seconds = table.results.count("pass"), time.monotonic() - started
    total = len(table.results) - table.results.count("n/a")
    print(f"\n{passed} of {total} passed, in {seconds:.0f} s. The logs are in {log}.")
    sys.exit(code != pytest.ExitCode.OK or passed < total)


if __name__ == "__main__":
    main()
