"""Runs programs of calls, and tells how a run with the watchdog is worse than torch's."""

import json
from dataclasses import dataclass

from differential.handlers import missed_handlers
from differential.interpret import LONGEST_PROGRAM, run_programs
from differential.prepare import prepare

SLACK = 2.0


def run_calls(launcher, folder, programs, is_watched):
    """A CallsRun for each program, up to the first that ends its processes."""

    def job(rank):
        run_programs(rank, programs, is_watched)

    size, limit = programs[0]["ranks"], LONGEST_PROGRAM * len(programs)
    ranks = launcher.run(job, folder, size, enable=None, init=None, limit=limit)
    runs = []
    while len(runs) < len(programs) and all(run.is_whole() for run in runs):
        files = [folder / f"outcome{len(runs)}.{rank}" for rank in range(size)]
        calls = [json.loads(file.read_text()) if file.exists() else None for file in files]
        crowded = (folder / f"{len(runs)}.crowded.event").exists()
        log = "".join(rank.log for rank in ranks)
        runs.append(CallsRun(programs[len(runs)], calls, log, crowded))
    for rank, ending in enumerate(ranks):
        if ending.code != 0:
            runs[-1].calls[rank] = None
    return runs


@dataclass
class CallsRun:
    """One run of one program."""

    program: dict
    calls: list  # by rank: the outcome of each call, or None if the rank did not get through
    log: str
    groups_were_slow: bool

    def summary(self):
        return [f"rank {rank}: {own}" for rank, own in enumerate(self.calls)]

    def is_whole(self):
        return None not in self.calls

    def has_errors(self):
        return any("error" in it for own in self.calls for it in own.values())

    def was_crowded(self):
        """The machine has brought a call near its deadline, so its outcome proves nothing."""
        for event in prepare(self.program):
            began = [it["began"] for it in self._outcomes(event) if "began" in it]
            if "timeout" in event and began and max(began) - min(began) > 0.7 * event["timeout"]:
                return True
        return self.groups_were_slow

    def complaints(self, stock):
        """None if the calls gave other values, so that the two runs cannot be compared."""
        if self._values() != stock._values():
            return None
        missed = {
            f"no match for {name!r} in call {number} of rank {rank}"
            for rank, own in enumerate(self.calls)
            for number, outcome in own.items()
            for name in missed_handlers(stock.calls[rank][number], outcome)
        }
        return missed | {f"call {number} was late" for number in self._late_errors()}

    def _values(self):
        return [
            own and {number: it.get("value") for number, it in own.items()} for own in self.calls
        ]

    def _late_errors(self):
        """Each member's arrival may start the clock again, and no more than that."""
        return [
            event["number"]
            for event in prepare(self.program)
            for it in self._outcomes(event)
            if (timeout := self.program["groups"][event["group"]]["timeout"])
            and it["took"] > timeout * len(event["parts"]) + SLACK
        ]

    def _outcomes(self, event):
        number = str(event.get("number"))
        return [own[number] for own in self.calls if own and number in own]
