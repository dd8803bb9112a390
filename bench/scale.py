"""Measures how a diagnosis scales, with real processes and with many more simulated ranks."""

import json
from typing import Any

from . import faults
from .figures import Findings
from .options import Options
from .processes import ChildFailed, Job, run_program

MOST_LINES = 40
TARGET_SECONDS = {1024: 1, 16384: 1, 131_072: 4}
TARGET_MEGABYTES = 500
_INCIDENTS = ("mismatch", "stall")


def measure(options: Options) -> Findings:
    found = Findings()
    try:
        _run_real(found, 6 if options.quick else 64)
    except (ChildFailed, faults.WrongVerdict) as error:
        found.failures.append(f"real processes: {error}")
    if not options.simulator.exists():
        found.omit("simulated ranks", f"{options.simulator} is missing: run `make core`")
        return found
    runs = found.details["simulated"] = []
    for ranks in (2112,) if options.quick else TARGET_SECONDS:
        try:
            # Without `timeout` in between, the simulator would inherit our peak memory figure.
            command = ["timeout", "600", str(options.simulator), str(ranks)]
            runs.append(json.loads(run_program(command, limit=610)))
        except ChildFailed as error:
            found.failures.append(f"{ranks:,} simulated ranks: {error}")
        else:
            _add_simulated(found, runs[-1])
    if len(runs) >= 2:
        _add_growth(found, *runs[:2])
    return found


def _run_real(found: Findings, ranks: int) -> None:
    with Job(faults.Rank, ranks) as job:
        if not all(job.call("reduce", 20)):
            raise faults.WrongVerdict(f"the healthy job was not left alone:\n{job.output()}")
        seconds, report = faults.provoke(job, ranks, faults.FAULTS["mismatch"], delay=0.5)
    name = f"{ranks} real processes"
    found.add(f"{name}: mismatch to last exception", 1000 * seconds, "ms", note="right verdict")
    found.add(f"{name}: message", len(report.message.splitlines()), "lines", MOST_LINES)
    found.details["real"] = {"ranks": ranks, "message": report.message}


def _add_simulated(found: Findings, run: dict[str, Any]) -> None:
    """Adds the coordinator's costs in one run. The simulator has already checked the verdicts."""
    name = f"{run['ranks']:,} simulated ranks"
    found.add(f"{name}: CPU to join", run["join_cpu_s"], "s")
    found.add(f"{name}: open to the coordinator", run["connections"], "connections")
    found.add(f"{name}: steady state, of a core", 100 * run["steady_cpu_share"], "%", 5)
    for incident in _INCIDENTS:
        target = TARGET_SECONDS.get(run["ranks"])
        found.add(f"{name}: CPU for a {incident} verdict", run[incident]["cpu_s"], "s", target)
        found.add(
            f"{name}: wall time to a {incident} verdict", run[incident]["wall_s"], "s", target
        )
    lines = max(run[incident]["message_lines"] for incident in _INCIDENTS)
    found.add(f"{name}: longest message", lines, "lines", MOST_LINES)
    found.add(f"{name}: peak memory", run["peak_rss_mb"], "MB", TARGET_MEGABYTES)


def _add_growth(found: Findings, small: dict[str, Any], large: dict[str, Any]) -> None:
    factor = large["ranks"] / small["ranks"]
    growth = {"steady state": large["steady_cpu_share"] / small["steady_cpu_share"]}
    growth |= {f"a {each}": large[each]["cpu_s"] / small[each]["cpu_s"] for each in _INCIDENTS}
    for name, ratio in growth.items():
        found.add(f"{factor:.0f} times the simulated ranks: CPU for {name}", ratio, "times", factor)
