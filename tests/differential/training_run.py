"""Runs a training program, and tells how a run with the watchdog is worse than torch's."""

import json
import math
from dataclasses import dataclass

from differential.checkpoints import is_worse, worth_of
from differential.generate import LAST_STEP, TRAINING_TIMEOUT
from differential.handlers import missed_handlers
from differential.train import train

LONGEST_TRAINING = 50
SLACK = 3.0
# Torch ends a rank on NCCL this long after its timeout. By default that takes up to a minute.
QUICK_END = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
# Flight Recorder's dump costs more than all the rest of a program, so only a few have one.
NO_DUMP = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_FR_DUMP_ON_TIMEOUT": "0"}
LONGEST_DUMP = 15


def run_training(launcher, folder, programs, is_watched):
    """A list of one TrainingRun, since the program ends its processes."""
    program = programs[0]

    def job(rank):
        train(rank, program, is_watched)

    env = QUICK_END | ({} if program["dumps"] else NO_DUMP)
    ranks = launcher.run(
        job, folder, program["ranks"], enable=None, init=None, env=env, limit=LONGEST_TRAINING
    )
    files = {
        save["file"]: worth_of(folder / save["file"], save["writer"], LAST_STEP)
        for save in program["saves"]
    }
    endings = [_read_ending(folder / f"notes{rank}", each) for rank, each in enumerate(ranks)]
    return [TrainingRun(program, endings, files, "".join(rank.log for rank in ranks))]


@dataclass
class _Ending:
    """How one rank fared. Its other times are seconds since `began`."""

    began: float | None  # when it came to the faulty step
    code: int | None
    first_error: dict
    failed_after: float  # at its first error, or else at its end
    ended_after: float


def _read_ending(path, rank):
    start, *errors = map(json.loads, path.read_text().splitlines()) if path.exists() else [None]
    if start is None:
        return _Ending(None, rank.code, {}, math.inf, math.inf)
    ended = rank.ended_at or math.inf
    error = errors[0] if errors else {}
    failed, ended = (round(at - start["at"], 2) for at in (error.pop("at", ended), ended))
    return _Ending(start["at"], rank.code, error, failed, ended)


@dataclass
class TrainingRun:
    program: dict
    endings: list  # by rank
    files: dict  # by name: the Worth
    log: str

    def summary(self):
        return [*(f"rank {rank}: {it}" for rank, it in enumerate(self.endings)), str(self.files)]

    def is_whole(self):
        return all(it.began for it in self.endings)

    def has_errors(self):
        return any(it.code != 0 or it.first_error for it in self.endings)

    def was_crowded(self):
        began = [it.began for it in self.endings if it.began]
        return self.is_whole() and max(began) - min(began) > TRAINING_TIMEOUT / 4

    def complaints(self, stock):
        if not self.is_whole():
            return None
        found = {
            f"{name} is {worth}"
            for name, worth in self.files.items()
            if is_worse(worth, stock.files[name])
        }
        if self._has_failed() and not stock._has_failed():
            found.add("the job failed")
        # An error waits for a save, and an exit for the dump, which QUICK_END denies torch.
        slack = SLACK + max((save["seconds"] for save in self.program["saves"]), default=0)
        exit_slack = slack + LONGEST_DUMP * self.program["dumps"]
        for rank, (ours, theirs) in enumerate(zip(self.endings, stock.endings, strict=True)):
            if not self._is_interrupted_before_the_store(rank):
                for name in missed_handlers(theirs.first_error, ours.first_error):
                    found.add(f"no match for {name!r} on rank {rank}")
            if ours.first_error and ours.failed_after > theirs.failed_after + slack:
                found.add(f"rank {rank} failed later")
            if ours.ended_after > theirs.ended_after + exit_slack:
                found.add(f"rank {rank} ended later")
        return found

    def _is_interrupted_before_the_store(self, rank):
        """A stalled rank raises where it stands. Under torch it goes on, and the store's error
        that it meets later is none that ours takes the place of."""
        program = self.program
        is_stalled = program["fault"] == "stall" and program["faulty_rank"] == rank
        return is_stalled and program["call"] in ("store", "new_group")

    def _has_failed(self):
        return any(it.code != 0 for it in self.endings)
