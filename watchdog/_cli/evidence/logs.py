"""Gives each rank what the logs say of it, and tells a first failure from its echoes."""

from __future__ import annotations

import re
import signal

from ..._flight_recorder import UNKNOWN, Call, Group, Signature, State, group_label, op_family
from .launcher_log import Exit
from .log_events import Events, LogEvents, TimedOutWork
from .log_lines import number_of
from .model import Crash, Evidence, LooseWait, RankEvidence, Thread
from .names import families_of_logs
from .stacks import failed_wait_in, wait_in

# Errors that only say that a wait for other ranks has failed.
_ECHO = re.compile(
    r"gloo/transport|Gloo connectFullMesh|monitoredBarrier|Connection (closed|reset) by peer"
    r"|collective operation timeout|NCCL communicator was aborted|remote process exit"
    r"|setting up NCCL communicator|[Ss]ocket Timeout|Application timeout caused pair"
)
_ECHO_TYPES = ("DistStoreError", "DistNetworkError", "DistBackendError")
_OWN_NCCL_ERROR = re.compile(r"invalid (usage|argument)|unhandled cuda error")
_PEER_LEFT = re.compile(r"(closed|reset) by (remote )?peer|remote process exit|Broken pipe")
_TIMEOUT = re.compile(
    r"(?:Timed out waiting|timeout after|timed out after|Barrier in) (\d{1,12}) ?ms"
)
_JOINED = re.compile(r"\d+/(\d{1,7}) clients joined")
_FINGERPRINT = re.compile(
    r"is running collective: CollectiveFingerPrint\(SequenceNumber=(\d{1,15}),? ?OpType=(\w+)"
    r"(?:, TensorShape=(\[[\d, ]*\]))?"
)
_INTERRUPTS = ("KeyboardInterrupt", "SignalException")
_OUR_ERRORS = re.compile(r"(collective_)?watchdog\.\w+Error")


def hand_over_logs(logs: dict[str, LogEvents], evidence: Evidence) -> None:
    """`logs` is by path, with the empty files."""
    ranks_of_files = _ranks_of_files(logs)
    exits = [(it, log) for log in logs.values() for it in log.launcher.exits]
    prefixed = {rank for log in logs.values() for rank in log.ranks}
    for each in (*prefixed, *ranks_of_files.values()):
        evidence.rank(each)
    failed = {it.rank for it, _ in exits if it.code > 0}
    printed: dict[int, Crash] = {}
    for path, log in logs.items():
        evidence.state_world_size(log.world_size)
        if log.has_folded_lines:
            evidence.may_hide_ranks = True
            evidence.gaps.append("the lines that Ray has folded: set RAY_DEDUP_LOGS=0")
        numbers_are_ranks = _writers_are_ranks(log)
        for who, events in sorted(log.events.items(), key=lambda item: isinstance(item[0], str)):
            rank = _rank_of(who, log, numbers_are_ranks, ranks_of_files.get(path))
            if rank is None:
                _note_unplaced(events, path, evidence)
                continue
            _add_events(events, evidence.rank(rank), evidence)
            if events.printed_error is not None:
                printed[rank] = events.printed_error
        _count_torchruns_ranks(log, evidence)
    _add_printed_errors(printed, failed, evidence)
    for ended, log in exits:
        if not ended.is_task or (_writers_are_ranks(log) and len(exits) == _tasks_among(exits)):
            _add_exit(ended, ended.pid in log.launcher.signalled, evidence)
        else:
            evidence.findings.append(f"Slurm's task {ended.rank} on {ended.host} was killed.")


def _tasks_among(exits: list[tuple[Exit, LogEvents]]) -> int:
    return sum(it.is_task for it, _ in exits)


def _ranks_of_files(logs: dict[str, LogEvents]) -> dict[str, int]:
    """Names count only where no file of their kind contradicts its own, as a node's log does."""
    ranks = {path: min(log.ranks) for path, log in logs.items() if len(log.ranks) == 1}
    ranks = {path: rank for path, rank in ranks.items() if not logs[path].launcher.exits}
    for family in families_of_logs(logs):
        if all(logs[path].ranks <= {rank} for path, rank in family.items()):
            ranks |= family
    return ranks


def _writers_are_ranks(log: LogEvents) -> bool:
    return all(
        ranks == {number_of(writer)} or number_of(writer) is None
        for writer, ranks in log.ranks_of_writers.items()
    )


def _rank_of(who: int | str, log: LogEvents, is_numbered: bool, of_file: int | None) -> int | None:
    if isinstance(who, int):
        return who
    if who and len(ranks := log.ranks_of_writers.get(who, ())) == 1:
        return min(ranks)
    return number_of(who) if is_numbered and number_of(who) is not None else of_file


def _count_torchruns_ranks(log: LogEvents, evidence: Evidence) -> None:
    """It lists the ranks that failed, and the pids of all others."""
    exits = [it for it in log.launcher.exits if it.pid]
    if len({it.host for it in exits}) == 1:
        evidence.state_world_size(len(log.launcher.signalled | {it.pid for it in exits}))


def _note_unplaced(events: Events, path: str, evidence: Evidence) -> None:
    if events.is_overflowed:
        evidence.has_unplaced_overflow = True
    if events.nccl_warning:
        _note_nccl_warning(events.nccl_warning, evidence)
    if (error := events.printed_error) is not None:
        evidence.unplaced_errors.append((path, error))


def _note_nccl_warning(warning: str, evidence: Evidence) -> None:
    if not any(each.startswith("NCCL warned") for each in evidence.findings):
        evidence.findings.append(f"NCCL warned: {warning[:300]}")


def _add_events(events: Events, own: RankEvidence, evidence: Evidence) -> None:
    if events.nccl_warning:
        _note_nccl_warning(events.nccl_warning, evidence)
    if events.is_overflowed:
        own.ending = "overflowed"
    if events.work is not None:
        _add_work(events.work, own)
    elif events.nccl2_timeout is not None:
        name, own.timed_out_after_ms = events.nccl2_timeout
        own.wait = own.wait or LooseWait("", (), seems_default=name == "0")
    if (
        events.default_counts
        and not own.has_dump
        and all(it.label != "default" for it in own.groups)
    ):
        enqueued, completed = (max(count, 0) for count in events.default_counts)
        calls = [Call(completed + 1, Signature(""), State.QUEUED)] if enqueued > completed else []
        own.groups.append(Group("0", "default", True, count=enqueued, calls=calls))
    # In a chain, the first exception says what happened, and the last what ended the rank.
    for error in events.errors:
        if not _add_echo(error, own, evidence):
            own.crash = None if own.wait or own.timed_out_after_ms else own.crash or error
    if events.fatal_error and not own.wait and not own.timed_out_after_ms:
        own.crash = own.crash or Crash("a fatal error", events.fatal_error, ())


def _add_work(work: TimedOutWork, own: RankEvidence) -> None:
    own.timed_out_after_ms = own.timed_out_after_ms or work.timeout_ms
    op, stack = op_family(work.op), tuple(work.stack)
    op = "barrier" if op == "all_reduce" and stack and stack[0].function == "barrier" else op
    # Transfers, also in a batch, have numbers of their own.
    if work.group is None or op in ("", "send", "recv"):
        is_default = work.group is not None and work.group[1] == "default_pg"
        own.wait = own.wait or LooseWait(op, stack, is_default)
    elif not own.has_dump:
        # Without the dtype, only the sizes of a reduction can be compared.
        agreed = work.elements_in if op in ("all_reduce", "reduce_scatter", "reduce") else UNKNOWN
        # Torch logs a barrier as an all_reduce of one element, and not every rank has a stack.
        signature = Signature("all_reduce" if op == "barrier" else op, "", work.elements_in, agreed)
        signature = signature._replace(bytes=work.elements_in) if op == "barrier" else signature
        call = Call(work.seq, signature, State.QUEUED, stack)
        label = group_label(*work.group)
        own.groups.append(Group(work.group[0], label, True, count=work.seq, calls=[call]))


def _add_echo(error: Crash, own: RankEvidence, evidence: Evidence) -> bool:
    """Returns False for an error that is the rank's own."""
    if _OUR_ERRORS.fullmatch(error.type):
        evidence.own_verdict = evidence.own_verdict or f"{error.type}: {error.text}"
        return True
    if error.type.endswith(_INTERRUPTS):
        own.wait = own.wait or wait_in(error.stack)
        own.threads = own.threads or [Thread("", "", error.stack)]
        return True
    if found := _FINGERPRINT.search(error.text):  # TORCH_DISTRIBUTED_DEBUG=DETAIL
        sizes = [int(it) for it in re.findall(r"\d{1,9}", found[3] or "")][:1]
        signature = Signature(op_family(found[2]), "", *sizes * 2)
        call = Call(1, signature, State.QUEUED, error.stack)
        own.groups = own.groups or [Group("detail", "", False, count=1, calls=[call])]
        return True
    is_in_set_up = (
        error.type == "RuntimeError" and "imed out" in error.text and wait_in(error.stack)
    )
    if not (_is_echo(error) or is_in_set_up):
        return False
    if own.wait is None or not own.wait.stack:
        seems_default = own.wait is not None and own.wait.seems_default
        wait = failed_wait_in(error.stack)
        own.wait = wait._replace(seems_default=seems_default or wait.seems_default)
        own.saw_peer_leave = bool(_PEER_LEFT.search(error.text))
    if timeout := _TIMEOUT.search(error.text):
        own.timed_out_after_ms = own.timed_out_after_ms or int(timeout[1])
    if joined := _JOINED.search(error.text):
        evidence.state_world_size(int(joined[1]))
    return True


def _add_printed_errors(printed: dict[int, Crash], failed: set[int], evidence: Evidence) -> None:
    """A traceback without torch's prefix may have been caught, so it needs confirming."""
    others = {
        rank: error
        for rank, error in printed.items()
        if not _add_echo(error, evidence.ranks[rank], evidence)
    }
    waits = [own for own in evidence.ranks.values() if own.wait]
    in_set_up = any(own.wait and own.wait.op == "init_process_group" for own in waits)
    has_peer_left = any(own.saw_peer_leave for own in waits)
    has_timed_out = any(own.timed_out_after_ms for own in waits)
    for rank, error in others.items():
        own = evidence.ranks[rank]
        is_confirmed = rank in failed or in_set_up or (has_peer_left and not has_timed_out)
        if is_confirmed and not (own.wait or own.timed_out_after_ms):
            own.crash = own.crash or error
        elif not own.crash:
            evidence.unplaced_errors.append((f"the log of rank {rank}", error))


def _add_exit(ended: Exit, was_signalled: bool, evidence: Evidence) -> None:
    own = evidence.rank(ended.rank)
    own.host, own.pid = own.host or ended.host, own.pid or ended.pid
    has_own_story = own.wait or own.timed_out_after_ms or own.crash or own.ending
    if was_signalled or has_own_story or ended.code in (-signal.SIGTERM, -signal.SIGINT):
        return
    if ended.code == -signal.SIGABRT and evidence.has_unplaced_overflow:
        own.ending = "overflowed"
    elif ended.code > 0:
        if evidence.own_verdict:
            return
        # Before init_process_group, torch puts no rank before a traceback.
        errors = {it for _, it in evidence.unplaced_errors if not _is_echo(it)}
        if len(errors) == len({it for _, it in evidence.unplaced_errors}) <= 1:
            own.crash = errors.pop() if errors else Crash(f"exit code {ended.code}", "", ())
        else:
            evidence.findings.append(f"Rank {ended.rank} exited with code {ended.code}.")
    else:
        own.ending = "dead"
        hint = " That is how the out-of-memory killer ends a process." * (ended.code == -9)
        name = signal.strsignal(-ended.code) if -ended.code in signal.valid_signals() else ""
        if len(evidence.findings) < 2:
            evidence.findings.append(f"Rank {ended.rank} got signal {-ended.code} ({name}).{hint}")


def _is_echo(error: Crash) -> bool:
    is_of_the_kind = error.type.endswith(_ECHO_TYPES) and not _OWN_NCCL_ERROR.search(error.text)
    return is_of_the_kind or bool(_ECHO.search(error.text))
