"""Turns the timelines of a job's status into Chrome's JSON trace format, which Perfetto opens."""

import itertools
from collections.abc import Iterator
from typing import Any

from .schema import Status, TimedStep

_Event = dict[str, Any]


def of(status: Status) -> dict[str, Any]:
    """Returns the trace. Each rank is a process in it, and each group has one or more tracks."""
    timelines = status.get("timelines", [])
    hosts = {rank["rank"]: rank["host"] for rank in status["ranks"]}
    times = (call["arrived"] or 0 for each in timelines for call in each["calls"])
    origin = min(times, default=0)
    # Perfetto takes a track for a process's main thread if the two have the same id.
    track_ids = itertools.count(2 + max(hosts, default=0))
    events: list[_Event] = []
    for timeline in timelines:
        rank = timeline["rank"]
        pid = rank + 1  # Perfetto keeps pid 0 for the kernel.
        events.append(_name("process_name", f"rank {rank} ({hosts.get(rank)})", pid=pid))
        for group, calls in _tracks(timeline["calls"]):
            track = {"pid": pid, "tid": next(track_ids)}
            events.append(_name("thread_name", f"group ({group})", **track))
            events += (each | track for call in calls for each in _slices(call, origin))
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _name(kind: str, name: str, **ids: int) -> _Event:
    return {"ph": "M", "name": kind, "args": {"name": name}, **ids}


def _tracks(calls: list[TimedStep]) -> list[tuple[str, list[TimedStep]]]:
    """Spreads calls that overlap over several tracks, because the slices of a track must nest."""
    tracks: list[tuple[str, list[TimedStep]]] = []
    reached = [call for call in calls if call["arrived"] is not None]
    for call in sorted(reached, key=lambda each: each["arrived"] or 0):
        for group, earlier in tracks:
            if group == call["group"] and (earlier[-1]["ended"] or 0) <= (call["arrived"] or 0):
                earlier.append(call)
                break
        else:
            tracks.append((call["group"], [call]))
    return tracks


def _slices(call: TimedStep, origin: int) -> Iterator[_Event]:
    def slice_of(name: str, start: int | None, end: int | None) -> _Event:
        length = max((end or 0) - (start or 0), 0)
        return {"ph": "X", "name": name, "ts": (start or 0) - origin, "dur": length}

    name = f"{call['op']} at {call['site']}" if call["site"] else call["op"]
    name += " (unfinished)" if call["ended"] is None else ""
    facts = {"call": call["call"], "seq": call["seq"], "issued_at_us": call["issued"] - origin}
    yield slice_of(name, call["arrived"], call["ended"]) | {"args": facts}
    if call["waited_for"] is not None:
        waiting = f"waiting for rank {call['waited_for']}"
        yield slice_of(waiting, call["waited_from"], call["waited_until"])
