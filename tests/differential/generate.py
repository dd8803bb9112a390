"""Random programs, as JSON data.

A program is one list of events for the whole job, and each rank does its part of each in turn. So
it finishes, unless a rank is absent from a call, and it is still a program when any event is taken
out.
"""

import random

COLLECTIVES = ("all_reduce", "barrier", "all_gather", "broadcast", "empty_all_reduce")
HELPERS = ("daemon", "thread", "pool", "timer", "callback")
SIZES = (4, 4, 4, 50_000)
SHORT_TIMEOUTS = (1.0, 1.0, 2.0)
# Longer than a cycle takes to be proved, and well short of any deadline.
PROOF_TIME = {"gloo": 0.3, "nccl": 1.3}


def generate(seed, backend):
    """Only on Gloo may a call fail: on NCCL, torch then ends the process."""
    draw = _Draw(random.Random(f"{backend} {seed}"), backend)
    return {"seed": seed} | draw.program()


class _Draw:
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
