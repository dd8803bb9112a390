"""Runs programs both ways, and finds those that fare worse with the watchdog."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from differential.calls_run import CallsRun, run_calls
from differential.generate import is_training
from differential.training_run import TrainingRun, run_training

MOST_IN_ONE_JOB = 100
# Torch's own outcome can hang on a race, as between an error and a peer's last message.
TRIES_FOR_TORCH = 6
# A training program mostly waits, and its processes are small.
TRAININGS_FOR_A_JOB = 3


@dataclass
class Difference:
    complaints: set
    stock: CallsRun | TrainingRun
    watched: CallsRun | TrainingRun

    @property
    def program(self):
        return self.watched.program

    def __str__(self):
        return "\n".join(
            [
                f"{'; '.join(sorted(self.complaints))}: {json.dumps(self.program)}",
                *(f"torch, {line}" for line in self.stock.summary()),
                *(f"we, {line}" for line in self.watched.summary()),
                self.watched.log[-6000:],
            ]
        )


def _jobs_of(programs):
    """Lists of programs of calls that can share their processes."""
    open_jobs = {}
    for program in programs:
        job = open_jobs.setdefault(program["ranks"], [])
        job.append(program)
        ends = any(event.get("by") in ("exit", "_exit") for event in program["events"])
        if ends or len(job) == MOST_IN_ONE_JOB:
            yield open_jobs.pop(program["ranks"])
    yield from open_jobs.values()


class Judge:
    """For any thread."""

    def __init__(self, launcher, folder):
        self.launcher, self.folder = launcher, folder
        self.numbers = itertools.count()
        self.judged, self.with_errors, self.void = [], [], []  # programs

    def differences_by_job(self, programs, jobs):
        """Runs that many jobs at a time, and yields each one's differences as it ends."""
        with (
            ThreadPoolExecutor(jobs) as calls,
            ThreadPoolExecutor(jobs * TRAININGS_FOR_A_JOB) as trainings,
        ):
            shared = _jobs_of(itertools.filterfalse(is_training, programs))
            futures = [calls.submit(self.differences, job) for job in shared]
            futures += [
                trainings.submit(self.differences, [it]) for it in filter(is_training, programs)
            ]
            try:
                yield from (future.result() for future in as_completed(futures))
            finally:
                for future in futures:
                    future.cancel()

    def differences(self, job):
        with ThreadPoolExecutor(2) as pool:
            stock, watched = pool.map(self.run, [job] * 2, (False, True))
        return list(filter(None, map(self.compare, stock, watched)))

    def compare(self, stock, watched):
        """A complaint stands only if it holds against every run on torch alone."""
        program, standing = watched.program, None
        for attempt in range(TRIES_FOR_TORCH):
            if watched.was_crowded():
                (watched,) = self.run([program], True)
                continue
            if standing and all(" late" in it for it in standing):
                (watched,) = self.run([program], True)  # A busy machine delays any process.
            if attempt:
                (stock,) = self.run([program], False)
            if stock.is_whole() and (complaints := watched.complaints(stock)) is not None:
                standing = complaints if standing is None else standing & complaints
            if standing == set() or not stock.is_whole():
                break
        if standing != set() and (not stock.is_whole() or watched.was_crowded()):
            self.void.append(program)
            return None
        complaints = {"another outcome"} if standing is None else standing
        if "internal error" in watched.log:
            complaints.add("a fault of the watchdog")
        if complaints:
            return Difference(complaints, stock, watched)
        self.judged.append(program)
        if stock.has_errors():
            self.with_errors.append(program)
        return None

    def run(self, programs, is_watched):
        """A run for each program. Those after one that ends its processes get new ones."""
        folder = self.folder / f"job{next(self.numbers)}"
        start = run_training if is_training(programs[0]) else run_calls
        runs = start(self.launcher, folder, programs, is_watched)
        shutil.rmtree(folder)
        rest = programs[len(runs) :]
        return runs + (self.run(rest, is_watched) if rest else [])
