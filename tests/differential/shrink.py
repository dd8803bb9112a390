"""Makes a program that shows a difference as small as it can."""

import copy

from differential.generate import is_training

_PLAIN_TRAINING = {
    "handler": {"tests": [], "then": "raise"},
    "call": None,
    "is_async": False,
    "waits_by": "item",
    "destroys": False,
    "dumps": False,
}


def shrink(judge, difference):
    ways = (_without_event, _with_plain_part, _without_late)
    if is_training(difference.program):
        ways = (_without_save, _with_plain_choice)
    for _ in range(2):  # What is left may allow more.
        for simplify in ways:
            place = 0
            while (smaller := simplify(copy.deepcopy(difference.program), place)) is not None:
                found = smaller != difference.program and judge.differences([smaller])
                if found:
                    (difference,) = found
                else:
                    place += 1
    return difference


def _without_event(program, place):
    if place >= len(program["events"]):
        return None
    del program["events"][-1 - place]
    return program


def _with_plain_part(program, place):
    parts = [part for event in program["events"] for part in event.get("parts", ())]
    if place >= len(parts):
        return None
    parts[place].update(how="sync", delay=0)
    return program


def _without_late(program, place):
    if place >= len(program["late"]):
        return None
    del program["late"][place]
    return program


def _without_save(program, place):
    if place >= len(program["saves"]):
        return None
    del program["saves"][place]
    return program


def _with_plain_choice(program, place):
    choices = list(_PLAIN_TRAINING.items())
    return program | dict([choices[place]]) if place < len(choices) else None
