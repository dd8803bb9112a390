"""Show where each rank of a running job is now.

Run it on any host of the job, as the job's user and inside its container. The job goes on.

Exit code: 0 shown, 1 no job answered or the trace cannot be written, 2 wrong usage.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from .._outputs.terminal import CommandError, Style, complain, say, seconds
from .._reports import jobs, trace
from .._reports.phrases import counted, frame_phrase, listed, ranks_phrase
from .._reports.schema import RankStatus, RankSummary, Status
from .._reports.stacks import STACKS_HELP, print_stacks

_MOST_ROWS = 16
_MOST_FRAMES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pids",
        metavar="PID",
        type=int,
        nargs="*",
        help="a rank or the launcher of the job to show (default: all your jobs on this host)",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--stacks", action="store_true", help=STACKS_HELP)
    form.add_argument("--json", action="store_true", help="print one line of JSON for each job")
    form.add_argument(
        "--trace", metavar="FILE", help="write all ranks' recent calls as a trace for Perfetto"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds,
        default=10.0,
        help="how long a process may take to answer (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        pids = jobs.ranks_under(arguments.pids) or jobs.watched_pids()
    except OSError as error:
        raise CommandError(f"cannot list the jobs ({error}). Give the PID of a rank.") from None
    if not pids:
        raise CommandError(
            "no watched job of this user runs on this host. "
            "Run this as the job's user, and inside its container if it has one."
        )
    found = jobs.survey(pids, arguments.timeout, with_timelines=arguments.trace is not None)
    if arguments.trace is not None and found.jobs:
        _write_trace(found.jobs, arguments.trace)
    for at, job in enumerate(found.jobs if arguments.trace is None else ()):
        if arguments.json:
            say(json.dumps(job))
            continue
        if at > 0:
            say()
        _print_job(job)
        if arguments.stacks:
            print_stacks(job["parties"])
    for pid, why in sorted(found.failures.items()):
        complain(f"process {pid} {why}.")
    return 0 if found.jobs else 1


def _write_trace(found: list[Status], path: str) -> None:
    if len(found) > 1:
        raise CommandError(f"a trace shows one job, and {len(found)} answered. Give a rank's PID.")
    if not (timelines := found[0].get("timelines")):
        raise CommandError(
            "the job has no timed calls: it has made none, or has the basic adapter."
        )
    try:
        Path(path).write_text(json.dumps(trace.of(found[0])), encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}.") from None
    calls = counted(sum(len(each["calls"]) for each in timelines), "call")
    say(f"Wrote {calls} of {counted(len(timelines), 'rank')} to {path}. Open it in Perfetto.")


def _print_job(job: Status) -> None:
    hosts = list(dict.fromkeys(rank["host"] for rank in job["ranks"] if rank["host"]))
    say(f"Job of {counted(len(job['ranks']), 'rank')} on {listed(hosts)}", Style.BOLD)
    say()
    _print_summaries(job["parties"])
    say()
    _print_ranks(job["ranks"])
    if slowdowns := job.get("slowdowns"):
        say()
        for slowdown in slowdowns:
            say(f"Slowdown: {slowdown['text']}", Style.NOTE)
    if job["warning"]:
        headline, _, rest = job["warning"].partition("\n")
        say()
        say(f"Warning: {headline}", Style.NOTE)
        say(rest)


def _print_summaries(summaries: list[RankSummary]) -> None:
    names = [ranks_phrase(summary["ranks"]) for summary in summaries]
    width = min(max(map(len, names), default=0), 24)
    for name, summary in zip(names, summaries, strict=True):
        say(f"  {name:{width}}  {summary['detail']}")
        frames = [frame for frame in summary["stack"] if frame["user"]] or summary["stack"][:1]
        for frame in frames[:_MOST_FRAMES]:
            say(f"{'':{width + 6}}{frame_phrase(frame)}   {frame['text'] or ''}".rstrip())


def _print_ranks(ranks: list[RankStatus]) -> None:
    shown = ranks
    if len(ranks) > _MOST_ROWS:
        # Ranks without a wait share come first: they have left, or do not answer.
        shown = sorted(ranks, key=lambda rank: rank["wait_share"] or 0)[:_MOST_ROWS]
    width = max((len(rank["host"] or "") for rank in shown), default=0)
    row = f"  {{:>5}}  {{:{max(width, 4)}}}  {{:>7}}  {{:>11}}  {{:>7}}".format
    say(row("rank", "host", "pid", "collectives", "waiting"), Style.DIM)
    for rank in shown:
        share = "-" if rank["wait_share"] is None else f"{rank['wait_share']:.0%}"
        calls = "-" if rank["collectives"] is None else rank["collectives"]
        say(row(rank["rank"], rank["host"] or "-", rank["pid"] or "-", calls, share))
    if len(shown) < len(ranks):
        say(f"  These {len(shown)} ranks wait least. --json lists all {len(ranks):,}.")
