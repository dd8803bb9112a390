"""The long run. It prints each difference, and then the first one shrunk."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

from differential.generate import generate
from differential.judge import Judge
from differential.shrink import shrink
from harness import Backend, Launcher
from watchdog._build import load_native


def run(backend, options, say):
    began, launcher = time.monotonic(), Launcher(Backend(backend))
    seeds = range(options.first_seed, options.first_seed + options.programs)
    with contextlib.closing(launcher), tempfile.TemporaryDirectory() as folder:
        judge, differences = Judge(launcher, Path(folder)), []
        for found in judge.differences_by_job(
            [generate(it, backend) for it in seeds], options.jobs
        ):
            differences += found
            for difference in found:
                say(difference)
            say(
                f"{backend}, {time.monotonic() - began:.0f} s: {len(differences)} differ, "
                f"{len(judge.judged)} agree ({len(judge.with_errors)} with errors), "
                f"{len(judge.void)} could not be judged"
            )
        if judge.void:
            say(f"Seeds that could not be judged: {[it['seed'] for it in judge.void]}")
        if differences and options.shrink:
            say(f"Shrunk, for tests/differential/found.jsonl:\n{shrink(judge, differences[0])}")
    return not differences and len(judge.void) <= options.programs // 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("gloo", "nccl"), action="append")
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=6, help="at a time; each needs about 1.5 GB")
    parser.add_argument("--shrink", action=argparse.BooleanOptionalAction, default=True)
    options, out = parser.parse_args(), sys.stdout

    def say(text):
        print(text, file=out, flush=True)

    load_native()
    # The launcher prints every rank's log.
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        clean = [run(backend, options, say) for backend in options.backend or ("gloo", "nccl")]
    sys.exit(not all(clean))


main()
