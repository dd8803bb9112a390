"""Turns the logs into evidence for the core's rules, or into a verdict where those cannot help."""

from __future__ import annotations

import re
import signal

from ..._reports.phrases import counted, listed, ranks_phrase
from ..._torch.flight_recorder import op_family
from ..model import Crash, Evidence, Verdict
from ..secrets import masked
from ..stacks import is_in_signal_handler, place_of, wait_in
from .events import Event, Kind
from .failures import Failures
from .messages import signal_name
from .ranks import Ranks
from .runs import Log, latest_run
from .stuck import judge_barrier, judge_stacks, judge_stall, may_be_rank, places
from .waits import add_waits, has_timed_out, timeout_of

_OUR_ERRORS = re.compile(r"(collective_)?watchdog\.\w+Error")
_ABSENT = re.compile(r"Ranks? (\d[\d, ]*) failed to pass monitoredBarrier")


def hand_over_logs(all_logs: list[Log], oldest: float, evidence: Evidence) -> None:
    logs, others = latest_run(all_logs, oldest)
    ranks = Ranks(logs, evidence.world_size)
    events = [it for log in logs for it in sorted(log.run.events.values(), key=lambda it: it.line)]
    for event in events:
        if "launcher" not in event.fields:
            event.process = event.process._replace(rank=ranks.rank_of(event.path, event.process))
    failures = Failures(events, {log.path: log.progress for log in logs})
    _count_ranks(logs, ranks, failures, evidence)
    first = _judge(failures, evidence)
    _quote(first, failures, evidence)
    earlier = [it for log in logs for it in log.earlier]
    evidence.findings += [f"An earlier run had failed, at {it.quoted()}" for it in earlier[-3:]]
    evidence.other_runs += [log.path for log in others]
    has_trouble = any(it.kind not in (Kind.STARTED, Kind.SUCCEEDED, Kind.WARNING) for it in events)
    evidence.has_trouble |= has_trouble or bool(earlier)
    evidence.shows_health |= _has_succeeded(logs, failures.of[Kind.SUCCEEDED])
    if count := sum(log.is_of_a_job for log in logs):
        evidence.read.append(counted(count, "log"))


def _has_succeeded(logs: list[Log], successes: list[Event]) -> bool:
    """Returns whether each log ends with a launcher's report of success, for all of the ranks."""
    size = max((log.run.world_size for log in logs), default=0)
    # DeepSpeed reports each process by its pid, and torchrun reports the whole job at once.
    is_whole = 0 < size <= len(successes) or any(not it.process.pid for it in successes)
    return is_whole and all(log.ends_well for log in logs if log.is_of_a_job)


def _count_ranks(logs: list[Log], ranks: Ranks, failures: Failures, evidence: Evidence) -> None:
    """Finds the size of the job, and whether these logs may lack some ranks' output altogether."""
    heard = {
        ranks.rank_of(log.path, it)
        for log in logs
        for it in (*log.run.writers, *(e.process for e in log.run.events.values() if e.error))
    }
    heard |= {*ranks.of_files.values(), *(it.process.rank for it in failures.waits)}
    endings = failures.of[Kind.ENDED] + failures.of[Kind.STOPPED]
    for rank in heard | {it.process.rank for it in endings}:
        if rank is not None:
            evidence.rank(rank)
    # A launcher lists the pids of all its ranks as it ends them.
    pids = {
        it.process.pid for it in endings if it.kind is Kind.STOPPED or it.process.rank is not None
    }
    is_one_node = len({it.process.host for it in endings} - {""}) <= 1
    launched = len(pids - {0}) if is_one_node and failures.of[Kind.STOPPED] else 0
    is_whole = launched > max(evidence.ranks, default=0)
    evidence.state_world_size(max([launched * is_whole, *(log.run.world_size for log in logs)]))
    evidence.was_stopped |= bool(failures.of[Kind.STOPPED])
    size = max(evidence.world_size, max(evidence.ranks, default=0) + 1)
    unheard = {*range(size)} - heard
    # A launcher that tags lines with a local rank, as `torchrun --tee` does, may omit some ranks.
    writers = [it for log in logs for it in log.run.writers] + [it.process for it in failures.waits]
    is_filtered = any(it.local_rank is not None for it in writers)
    is_whole_log = bool(evidence.world_size) or any(log.progress for log in logs)
    is_shared = not ranks.of_files and not is_filtered and is_whole_log
    is_audible = not unheard or (is_shared and (launched == size or len(unheard) == 1 < size - 1))
    is_folded = any(log.run.is_folded for log in logs)
    has_unranked = any(
        it.process.rank is None and it.error and it.error.stack
        for it in failures.waits
        if "launcher" not in it.fields
    )
    # Torch repeats a timeout without its rank tag as it aborts, which must not count as a new rank.
    placed = {it.process.group_rank for it in failures.waits if it.process.rank is not None}
    if {it.process.group_rank for it in failures.waits} - placed - {None}:
        has_unranked = True
        evidence.gaps.append(
            "which ranks timed out, as NCCL's [Rank N] counts within a group: give each rank's "
            "own log, or --world-size"
        )
    if failures.waits and not evidence.has_dumps:
        evidence.may_hide_ranks |= is_folded or has_unranked or not is_audible
    if is_folded and failures.waits:
        evidence.gaps.append("the lines that Ray has folded: set RAY_DEDUP_LOGS=0")


def _judge(failures: Failures, evidence: Evidence) -> Event | None:
    """Notes what failed in the evidence, and returns the first failure."""
    of = failures.of
    if ours := [it for it in of[Kind.ERROR] if it.error and _OUR_ERRORS.fullmatch(it.error.type)]:
        evidence.own_verdict = masked(ours[0].text)
        return ours[0]
    if outside := failures.outside:
        why = outside.fields.get("why", "").lower() or _sender(outside)
        evidence.verdict = Verdict(f"the job was ended from outside ({why}) before any rank failed")
        evidence.findings += places([it for it in of[Kind.OUTSIDE] if "launcher" not in it.fields])
        evidence.gaps.append("whether the job was stuck by then")
        return outside
    _add_waits(failures, evidence)
    if of[Kind.OVERFLOW]:
        _add_overflows(failures, evidence)
        return of[Kind.OVERFLOW][0]
    if culprits := failures.culprits():
        _add_culprits(culprits, failures, evidence)
        return culprits[0]
    for echo in () if of[Kind.SUCCEEDED] else of[Kind.ECHO]:
        if not failures.is_late(echo) and (absent := _ABSENT.search(echo.text)):
            evidence.verdict = judge_barrier(echo, absent[1], failures.waits, evidence)
            return (failures.waits or [echo])[0]
    if of[Kind.STALL] and not failures.waits:
        evidence.verdict = judge_stall(of[Kind.STALL][-1])
        return of[Kind.STALL][-1]
    stacks = [it for it in of[Kind.STACK] if may_be_rank(tuple(it.frames))]
    if stacks and not failures.waits and not of[Kind.ENDED]:
        evidence.verdict = judge_stacks(stacks, evidence)
    return next(iter(failures.waits + failures.noticed + of[Kind.ENDED] + of[Kind.OUTSIDE]), None)


def _sender(outside: Event) -> str:
    if outside.code is not None:
        return signal_name(outside.code)
    return "cancelled" if outside.error is None else outside.error.type.rpartition(".")[2]


def _add_waits(failures: Failures, evidence: Evidence) -> None:
    of = failures.of
    # A SIGTERM handler's own calls fail since the peers are gone, so they are no cause.
    waits: list[Event] = []
    late: list[Event] = []
    for it in failures.waits:
        is_handlers = it.error is not None and is_in_signal_handler(it.error.stack)
        (late if is_handlers or (failures.is_late(it) and not timeout_of(it)) else waits).append(it)
    add_waits(waits, of[Kind.GROUP] + of[Kind.COUNTS] + of[Kind.CALL_STACK], evidence)
    # These ranks are not blamed for logging no wait: torch aborts a rank whose call timed out, and
    # one that exits may have caught a peer's error.
    exits = [it for it in of[Kind.ENDED] if (it.code or 0) > 0 or it.code == -signal.SIGABRT]
    fatal = [it for it in of[Kind.TROUBLE] + of[Kind.ERROR] if it.is_fatal]
    # A backend's unknown error may be a timeout, unless the rank only heard of another's timeout.
    told = {it.process.rank for it in failures.noticed}
    unread = [it for it in of[Kind.TROUBLE] if "backend" in it.fields]
    for event in late + exits + fatal + [it for it in unread if it.process.rank not in told]:
        if event.process.rank is not None:
            evidence.rank(event.process.rank).is_excused = True
    for event in of[Kind.ENDED]:
        if event.process.rank is not None:
            own = evidence.rank(event.process.rank)
            own.host, own.pid = own.host or event.process.host, own.pid or event.process.pid


def _add_overflows(failures: Failures, evidence: Evidence) -> None:
    aborted = [it for it in failures.of[Kind.ENDED] if it.code == -signal.SIGABRT]
    ranks = {it.process.rank for it in failures.of[Kind.OVERFLOW] + aborted}
    for rank in ranks:
        if rank is not None:
            evidence.rank(rank).ending = "overflowed"
    if ranks == {None}:
        headline = "the ranks' calls differ in size: one got a larger message than expected"
        evidence.verdict = Verdict(headline, "mismatch")


def _add_culprits(culprits: list[Event], failures: Failures, evidence: Evidence) -> None:
    first = culprits[0]
    others = {*range(evidence.world_size)} - {it.process.rank for it in failures.waits}
    is_unranked = all(it.process.rank is None for it in culprits)
    if is_unranked and len(others) == 1 < evidence.world_size and first.is_fatal:
        first.process = first.process._replace(rank=others.pop())  # All other ranks were waiting.
    for event in culprits:
        if (rank := event.process.rank) is not None and event.error is not None:
            own = evidence.rank(rank)
            own.crash = own.crash or _crash(event.error)
            own.wait, own.groups = None, own.groups if own.has_dump else []
        elif rank is not None:
            own = evidence.rank(rank)
            own.ending, own.signal = "dead", own.signal or -(event.code or 0)
    if first.code == -signal.SIGKILL:
        evidence.findings.append("SIGKILL is how the out-of-memory killer ends a process.")
    blamed = {it.process.rank for it in culprits}
    if later := [it for it in failures.errors if it.process.rank not in blamed | {None}]:
        names = ranks_phrase(it.process.rank or 0 for it in later)
        evidence.findings.append(f"Later errors are those of {names}, as at {later[0].quoted()}")
    if blamed != {None}:
        return
    process = max((it.process for it in culprits), key=lambda it: len(str(it)))
    name = first.fields.get("launcher", process)
    if first.error is None:
        how = f"was killed by {signal_name(first.code)}" if first.code else "died"
        headline = f"{name} {how}"
    else:
        error = _crash(first.error)
        text = f": {masked(error.text)[:120]}" * bool(error.text)
        headline = f"{name} crashed with {error.type}{text} {place_of(error.stack)}".rstrip()
    cause = "lost" if first.error is None else "crashed"
    evidence.verdict = Verdict(headline, cause, [], [(process.host, process.pid)])
    evidence.gaps.insert(0, "the global rank of that process, which the log does not give")


def _crash(error: Crash) -> Crash:
    return error._replace(type=error.type or "a fatal error")


def _quote(first: Event | None, failures: Failures, evidence: Evidence) -> None:
    of = failures.of
    quotes = []
    if first is not None:
        evidence.failure = _failure_phrase(first, failures)
        noun = "ending" if first is failures.outside else "first failure"
        quotes.append(f"The {noun} is at {first.quoted()}")
        quotes += [f"That led to {masked(first.led_to)[:300]}"] * bool(first.led_to)
    doubtful = [it for it in of[Kind.ERROR] + of[Kind.ECHO] if not it.is_fatal][-1:]
    if first is None or (first.kind is Kind.ENDED and (first.code or 0) > 0):
        doubtful += of[Kind.TROUBLE]
    if doubtful and not failures.errors and doubtful[0] is not first:
        evidence.doubt = doubtful[0].error.type if doubtful[0].error else ""
        quotes.append(f"An error that may have been caught is at {doubtful[0].quoted()}")
    elif (first is None or first.kind is Kind.ENDED) and (
        outlived := [it for it in failures.outlived if it.error]
    ):
        quotes.append(f"The job went on after the error at {outlived[-1].quoted()}")
    # NCCL's warnings go to stdout, and so may be written after the error that they led to.
    flushed = of[Kind.WARNING] if first and "NCCL" in first.text else []
    warning = first and (first.warning or next(iter(flushed), None))
    if first and warning and warning.progress + 2 >= first.progress:
        quotes.append(f"NCCL's last warning is at {warning.quoted()}")
    evidence.findings[:0] = quotes


def _failure_phrase(first: Event, failures: Failures) -> str:
    """Says what has happened, for a headline that cannot say why."""
    if first.kind is Kind.ECHO:
        ranks = {it.process.rank for it in failures.waits if it.process.rank is not None}
        who = ranks_phrase(ranks) if ranks else first.fields.get("launcher", first.process)
        wait = wait_in(first.error.stack) if first.error else None
        logged = re.search(r"OpType=(\w+)", first.text)
        op = op_family(logged[1]) if logged else wait and wait.op
        how = "timed out" if has_timed_out(first) else "failed"
        return f"{who} {how} in {op or 'a wait for other ranks'}"
    if first.kind in (Kind.NOTICED, Kind.COUNTS):
        return f"torch found the job stuck, in {first.process}"
    exits = [it for it in failures.of[Kind.ENDED] if it.code == first.code] or [first]
    named = [it for it in exits if it.process.rank is not None] or exits
    who = listed(list(dict.fromkeys(str(it.process) for it in named)), 2)
    if first.code is None or first.code < 0:
        return f"{who} ended" + (f" by {signal_name(first.code)}" if first.code else "")
    return f"{who} exited with code {first.code}, and no traceback is known for that"
