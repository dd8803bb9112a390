"""Makes a program's outcome independent of timing, as far as torch allows."""

# These fail on every caller if one member is absent, whenever each arrives.
_NEED_ALL = ("all_reduce", "all_gather", "barrier", "transfer")


def prepare(program):
    """The events to run. At a "meet", ranks end what they began, and wait for each other unseen."""
    events, gone = [], set()
    spoilt = {}  # by group: the ops that have failed on it
    for number, event in enumerate(program["events"]):
        if event["do"] == "call":
            events += _call(event | {"number": number}, program, gone, spoilt)
        elif event["do"] == "remake" and not gone:
            spoilt.pop(event["group"], None)
            events += [_meet(range(program["ranks"])), event]
        elif event["do"] == "leave":
            gone.add(event["rank"])
            events.append(event)
        elif event["do"] == "enable":
            events.append(event)
    return [*events, _meet(set(range(program["ranks"])) - gone)]


def _call(event, program, gone, spoilt):
    group, op = program["groups"][event["group"]], event["op"]
    present = [part for part in event["parts"] if part["rank"] not in gone]
    fails = sum(part["how"] != "absent" for part in present) < len(event["parts"])
    # Their deadlines are close, and decide which of the two stays connected to a third member.
    is_race = op == "both_receive" and len(group["members"]) > 2
    if op == "both_receive":
        fails, op = True, "transfer"
    # An empty call completes alone, and what follows it is then a true mismatch.
    if not group["timeout"] or (fails and op == "empty_all_reduce"):
        return [] if fails else [event]
    earlier = spoilt.get(event["group"], set())
    # Every collective of a failed group raises with us, and transfers are best given their own.
    if earlier and op != "all_reduce" and earlier | {op} != {"transfer"}:
        return []
    if fails:
        spoilt[event["group"]] = earlier | {"both_receive" if is_race else op}
    if fails and not earlier and op in _NEED_ALL:
        return [event]  # Without a meeting, it can be part of a cycle.
    # Who gets a broadcast through must not depend on when an absent rank leaves.
    meeting = _meet(set(group["members"]) - gone)
    return [meeting, event | {"timeout": group["timeout"]}, *[meeting] * fails]


def _meet(ranks):
    return {"do": "meet", "ranks": sorted(ranks)}
