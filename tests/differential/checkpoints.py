"""The ways in which a training program writes its weights, and what each file is then worth."""

import json
import os
import time
from dataclasses import dataclass, field

import torch

WRITERS = ("torch.save", "open file", "rename", "json")
PIECES = 20


def write(path, writer, weights):
    if writer == "torch.save":
        torch.save([weights], path)
    elif writer == "open file":
        with open(path, "wb") as file:
            torch.save([weights], file)
    elif writer == "rename":
        torch.save([weights], f"{path}.tmp")
        os.replace(f"{path}.tmp", path)
    else:
        values = weights.tolist()
        with open(path, "w") as file:
            json.dump(values, file)


def write_slowly(path, writer, weights, seconds, on_progress):
    """Makes steady progress for that long, as on a network's disk."""
    pieces = [weights, *(torch.zeros(1024) for _ in range(PIECES))]
    target = f"{path}.tmp" if writer == "rename" else path
    with open(target, "wb", buffering=0) as file:
        torch.save(pieces, _SlowFile(file, seconds / PIECES, on_progress))
    if target != path:
        os.replace(target, path)


class _SlowFile:
    def __init__(self, file, pause, on_progress):
        self.file, self.pause, self.on_progress = file, pause, on_progress

    def write(self, data):
        if len(data) >= 4096:
            self.on_progress()
            time.sleep(self.pause)
        return self.file.write(data)

    def flush(self):
        self.file.flush()


@dataclass(frozen=True, order=True)
class Worth:
    """A later step beats an earlier one, and a file that misleads is worse than none."""

    score: int
    text: str = field(compare=False)

    def __repr__(self):
        return self.text


GARBAGE, TORN, MISSING = Worth(-2, "garbage"), Worth(-1, "torn"), Worth(0, "missing")
EMPTY = Worth(TORN.score, "empty")


def worth_of(path, writer, last_step):
    """After a whole step, each weight is the number of that step."""
    if not path.exists():
        return MISSING
    if not path.stat().st_size:
        return EMPTY
    try:
        if writer == "json":
            values = json.loads(path.read_text())
        else:
            values = torch.load(path, map_location="cpu")[0].tolist()
    except Exception:
        return TORN
    is_good = len(set(values)) == 1 and values[0] in range(1, last_step + 1)
    return Worth(int(values[0]), f"step {values[0]:.0f}") if is_good else GARBAGE


def is_worse(ours, theirs):
    """A new file may be opened under the quarantine, and stays empty when its save is refused."""
    return ours < theirs and not (ours is EMPTY and theirs is MISSING)
