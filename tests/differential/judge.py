"""Runs programs both ways, and finds those whose outcome the watchdog has changed."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from differential.interpret import LONGEST_PROGRAM, run_programs
from differential.prepare import prepare

MOST_IN_ONE_JOB = 100
# Torch's own outcome can hang on a race, as between an error and a peer's last message.
TRIES_FOR_TORCH = 6
SLACK = 2.0


@dataclass
class Run:
    """One run of one program."""

    calls: list  # by rank: the outcome of each call, or None if the rank did not get through
    log: str
    groups_were_slow: bool

    def results(self):
        return [
            own and {number: it.get("value") for number, it in own.items()} for own in self.calls
        ]

    def is_whole(self):
        return None not in self.calls

    def was_crowded(self, program):
        """The machine has brought a call near its deadline, so its outcome proves nothing."""
        for event in prepare(program):
            began = [it["began"] for it in self._outcomes(event) if "began" in it]
            if "timeout" in event and began and max(began) - min(began) > 0.7 * event["timeout"]:
                return True
        return self.groups_were_slow

    def late_errors(self, program):
        """Each member's arrival may start the clock again, and no more than that."""
        return [
            event["number"]
            for event in prepare(program)
            for it in self._outcomes(event)
            if (timeout := program["groups"][event["group"]]["timeout"])
            and it["took"] > timeout * len(event["parts"]) + SLACK
        ]

    def _outcomes(self, event):
        number = str(event.get("number"))
        return [own[number] for own in self.calls if own and number in own]


@dataclass
class Difference:
    program: dict
    what: str
    stock: Run
    watched: Run

    def __str__(self):
        return "\n".join(
            [
                f"{self.what}: {json.dumps(self.program)}",
                *(f"torch, rank {rank}: {own}" for rank, own in enumerate(self.stock.calls)),
                *(f"we, rank {rank}: {own}" for rank, own in enumerate(self.watched.calls)),
                self.watched.log[-6000:],
            ]
        )


def jobs_of(programs):
    """Lists of programs that can share their processes."""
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

    def differences(self, job):
        with ThreadPoolExecutor(2) as pool:
            stock, watched = pool.map(self.run, [job] * 2, (False, True))
        return list(filter(None, map(self.compare, job, stock, watched)))

    def compare(self, program, stock, watched):
        for _ in range(TRIES_FOR_TORCH):
            if watched.was_crowded(program):
                (watched,) = self.run([program], True)
            elif watched.is_whole() and watched.results() == stock.results():
                self.judged.append(program)
                if any("error" in it for own in stock.calls for it in own.values()):
                    self.with_errors.append(program)
                if "internal error" in watched.log:
                    return Difference(program, "a fault of the watchdog", stock, watched)
                late = watched.late_errors(program)
                return Difference(program, f"late in {late}", stock, watched) if late else None
            elif not stock.is_whole():
                break
            else:
                (stock,) = self.run([program], False)
        if not stock.is_whole() or watched.was_crowded(program):
            self.void.append(program)
            return None
        return Difference(program, "another outcome", stock, watched)

    def run(self, programs, is_watched):
        """A Run for each program. Those after one that ends its processes get new ones."""

        def job(rank):
            run_programs(rank, programs, is_watched)

        folder, size = self.folder / f"job{next(self.numbers)}", programs[0]["ranks"]
        limit = LONGEST_PROGRAM * len(programs)
        ranks = self.launcher.run(job, folder, size, enable=None, init=None, limit=limit)
        runs = []
        while len(runs) < len(programs) and all(run.is_whole() for run in runs):
            files = [folder / f"outcome{len(runs)}.{rank}" for rank in range(size)]
            calls = [json.loads(file.read_text()) if file.exists() else None for file in files]
            crowded = (folder / f"{len(runs)}.crowded.event").exists()
            runs.append(Run(calls, "".join(rank.log for rank in ranks), crowded))
        for rank, ending in enumerate(ranks):
            if ending.code != 0:
                runs[-1].calls[rank] = None
        shutil.rmtree(folder)
        rest = programs[len(runs) :]
        return runs + (self.run(rest, is_watched) if rest else [])
