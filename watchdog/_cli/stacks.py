"""Which stacks a party has, and how a terminal shows them."""

from __future__ import annotations

from collections.abc import Iterator

from .phrases import frame_phrase, ranks_phrase
from .schema import Frame, Party
from .terminal import Style, say

STACKS_HELP = "also print the whole stack of every thread and DataLoader worker"


def other_stacks(party: Party) -> Iterator[tuple[str, list[Frame]]]:
    """Those of its first rank's threads and workers, each with a name, that add to its own."""
    for thread in party["threads"]:
        if thread["stack"] and _places(thread["stack"]) != _places(party["stack"]):
            name = "main thread" if thread["main"] else f'thread "{thread["name"] or "?"}"'
            yield _joined(name, thread["activity"]), thread["stack"]
    for worker in party["workers"]:
        sample = None if worker["sample"] is None else f"loading sample {worker['sample']}"
        yield _joined(f"worker pid {worker['pid']}", sample, worker["activity"]), worker["stack"]


def print_stacks(parties: list[Party]) -> None:
    for party in parties:
        say()
        say(f"{ranks_phrase(party['ranks'])}: {party['detail']}", Style.BOLD)
        _print_frames(party["stack"])
        for name, stack in other_stacks(party):
            say(f"  {ranks_phrase(party['ranks'][:1])}, {name}")
            _print_frames(stack)


def _print_frames(stack: list[Frame]) -> None:
    for frame in stack:
        line = f"    {frame_phrase(frame, whole_path=True)}   {frame['text'] or ''}".rstrip()
        say(line, Style.PLAIN if frame["user"] else Style.DIM)


def _places(stack: list[Frame]) -> list[tuple[str, int | str]]:
    """A thread makes a call at one line of a library function, and waits for it at another."""
    return [(frame["file"], frame["line" if frame["user"] else "function"]) for frame in stack]


def _joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))
