"""Random programs, as JSON data.

A program of calls is one list of events for the whole job, and each rank does its part of each in
turn. So it finishes, unless a rank is absent from a call, and it is still a program when any event
is taken out.

A training program takes a few steps, in one of which a rank may fail. It has a handler for the
error, and saves its weights in several places.
"""

import random

from differential.checkpoints import WRITERS
from differential.handlers import HANDLERS

COLLECTIVES = ("all_reduce", "barrier", "all_gather", "broadcast", "empty_all_reduce")
HELPERS = ("daemon", "thread", "pool", "timer", "callback")
SIZES = (4, 4, 4, 50_000)
SHORT_TIMEOUTS = (1.0, 1.0, 2.0)
# Longer than a cycle takes to be proved, and well short of any deadline.
PROOF_TIME = {"gloo": 0.3, "nccl": 1.3}

# A training program needs processes of its own, which makes it several times as dear.
TRAINING_EVERY = 4
FAULTY_STEP, LAST_STEP = 3, 4
TRAINING_TIMEOUT = 3
FAULTS = {None: 1, "slow": 1, "stall": 5, "crash": 3, "exit": 1, "kill": 2, "mismatch": 2}
BACKGROUND = ("thread", "pool", "daemon")
PLACES = ("step", "except", "finally", "finally", "exit hook", "end", "thread", "pool")
# Within the timeout, beyond it, and beyond the 10 s after which a stuck rank is ended.
SLOW_SAVES = {1: 4, 7: 3, 14: 1}


def generate(seed, backend):
    source = random.Random(f"{backend} {seed}")
    if seed % TRAINING_EVERY == 0:
        return {"seed": seed} | _draw_training(source, backend)
    return {"seed": seed} | _DrawCalls(source, backend).program()


def is_training(program):
    return "saves" in program


def _draw_training(source, backend):
    def weighted(weights):
        return source.choices(list(weights), weights.values())[0]

    ranks = source.choice((2, 2, 2, 3))
    saves = [
        {
            "file": f"checkpoint{number}",
            "rank": source.randrange(ranks),
            "when": source.choice(PLACES),
            "writer": source.choice(WRITERS),
            "via_host": source.random() < 0.5,
            "exists": source.random() < 0.7,
            "seconds": 0,
        }
        for number in range(source.randint(2, 6))
    ]
    if source.random() < 0.4:
        saves[0] |= {
            "when": source.choice((*BACKGROUND, "step", "step", "except", "finally", "exit hook")),
            "writer": source.choice(("open file", "rename")),
            "seconds": weighted(SLOW_SAVES),
        }
    tests = source.choice(([], ["RuntimeError"], source.sample(list(HANDLERS), 3)))
    program = {
        "ranks": ranks,
        "fault": weighted(FAULTS),
        "faulty_rank": source.randrange(ranks),
        "call": weighted({None: 7, "barrier": 1, "new_group": 1, "store": 1}),
        "is_async": source.random() < 0.3,
        "waits_by": source.choice(("item", "cpu", "synchronize", None)),
        "handler": {"tests": tests, "then": source.choice(("raise", "stop", "go on"))},
        "destroys": source.random() < 0.4,
        "dumps": source.random() < 0.1,
        "saves": saves,
    }
    return _without_spinning(program) if backend == "nccl" else program


def _without_spinning(program):
    """NCCL spins with no deadline while it waits for a peer to make or destroy a group."""
    call = None if program["call"] == "new_group" else program["call"]
    fails_in_nccl = program["fault"] not in (None, "slow") and call != "store"
    destroys = program["destroys"] and fails_in_nccl and bool(program["waits_by"])
    return program | {"call": call, "destroys": destroys}


class _DrawCalls:
    """Only on Gloo may a call fail: on NCCL, torch then ends the process."""

    def __init__(self, source, backend):
        self.source, self.backend = source, backend
        self.ranks = range(source.choice((2, 3, 3)))
        self.may_fail = backend == "gloo" and self.chance(0.5)
        self.groups = [{"members": list(self.ranks), "timeout": None}]
        self.groups += [self.group() for _ in range(source.randint(1, 2 + self.may_fail))]

    def chance(self, share):
        return self.source.random() < share

    def group(self):
        members = sorted(self.source.sample(self.ranks, self.source.randint(2, len(self.ranks))))
        is_short = self.may_fail and self.chance(0.7)
        return {
            "members": members,
            "timeout": self.source.choice(SHORT_TIMEOUTS) if is_short else None,
        }

    def program(self):
        kinds = (self.call, self.remake, self.enable)
        weights = (12, 1 if self.backend == "gloo" else 0.1, 2)
        events = [each() for each in self.source.choices(kinds, weights, k=9)]
        if self.may_fail and self.chance(0.3):
            leave = {
                "do": "leave",
                "rank": self.source.choice(self.ranks),
                "by": self.source.choices(("destroy", "exit", "_exit"), (4, 1, 1))[0],
            }
            events.insert(self.source.randint(4, len(events)), leave)
        return {
            "ranks": len(self.ranks),
            "groups": self.groups,
            "late": [rank for rank in self.ranks if self.chance(0.15)],
            "events": events,
        }

    def call(self):
        number = self.source.randrange(len(self.groups))
        group = self.groups[number]
        if self.chance(0.35):
            op, callers = "transfer", self.source.sample(group["members"], 2)
        else:
            is_monitored = group["timeout"] and self.chance(0.2)
            op = "monitored_barrier" if is_monitored else self.source.choice(COLLECTIVES)
            callers = self.source.sample(group["members"], len(group["members"]))
        parts = [self.part(rank) for rank in callers]  # The first is the root, or the sender.
        if group["timeout"] and self.chance(0.3):
            self.source.choice(parts)["how"] = "absent"
        elif group["timeout"] and op == "transfer" and self.chance(0.2):
            op = "both_receive"
        size = self.source.choice(SIZES)
        return {"do": "call", "op": op, "group": number, "size": size, "parts": parts}

    def part(self, rank):
        how = self.source.choices(("sync", "async", self.source.choice(HELPERS)), (5, 2, 2))[0]
        is_slow = self.chance((0.12 if how in HELPERS else 0.012) / PROOF_TIME[self.backend])
        delay = PROOF_TIME[self.backend] if is_slow else self.source.choice((0, 0, 0, 0.03))
        return {"rank": rank, "how": how, "delay": delay}

    def remake(self):
        return {"do": "remake", "group": self.source.randrange(1, len(self.groups))}

    def enable(self):
        off, on = self.source.choices(((True, True), (False, True), (True, False)), (6, 3, 1))[0]
        return {"do": "enable", "rank": self.source.choice(self.ranks), "off": off, "on": on}
