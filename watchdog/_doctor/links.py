"""Runs the doctor under a launcher: the ranks check in, try pairs, and print one report."""

import contextlib
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from .._base.durations import DOCTOR_PAIR, DOCTOR_SLACK
from .._outputs.terminal import say
from .._reports.phrases import counted
from .blame import GPU_ADVICE, judge_pairs
from .check_in import judge_check_ins, merge_installs
from .child import Child, run_bounded
from .finding import Finding, Level, ProblemError, print_findings
from .launch import Launch
from .meeting import Meeting
from .member import Member, find_gpu, find_interfaces
from .pairs import Pair, plan_waves
from .probe import ABSENT, Failure, failure_of, probe


class Options(NamedTuple):
    backend: str | None
    timeout: float | None
    wait: float
    verbose: bool

    def pair_time(self, backend: str) -> float:
        return self.timeout or DOCTOR_PAIR[backend]


def check_links(launch: Launch, install: Iterable[Finding], options: Options) -> bool:
    findings = list(install)
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available():
        return print_findings(findings)
    own = _describe(launch, options, findings)
    meeting = Meeting(launch)
    try:
        with meeting.opened(options.wait):
            return _attend(meeting, own, findings, options)
    except ProblemError as error:
        unwell = [finding for finding in findings if finding.level is Level.PROBLEM]
        return print_findings([*unwell, Finding(Level.PROBLEM, *error.args)])


def _describe(launch: Launch, options: Options, findings: list[Finding]) -> Member:
    interfaces = run_bounded(partial(find_interfaces, launch), DOCTOR_PAIR["gloo"]).value
    gpu = None
    if options.backend != "gloo":
        outcome = run_bounded(partial(find_gpu, launch), DOCTOR_PAIR["nccl"])
        gpu = outcome.value
        if outcome.error is not None:
            text = f"CUDA does not start: {outcome.error}"
            findings.append(Finding(Level.PROBLEM, text, GPU_ADVICE))
    return Member(
        launch.rank,
        launch.world_size,
        socket.gethostname(),
        str(sys.modules["torch"].__version__),
        *(interfaces or ("", "")),
        *(gpu or (None, "")),
    )


def _attend(meeting: Meeting, own: Member, install: list[Finding], options: Options) -> bool:
    # The rank that prints shows its own install in full, so the others send only problems.
    amiss = [finding for finding in install if finding.level is not Level.OK]
    present = meeting.gather("check-in", [own, amiss], own.world_size, options.wait)
    installs = [
        (Member(*member), [Finding(Level(a), b, c) for a, b, c in f]) for member, f in present
    ]
    present = sorted((member for member, _ in installs), key=lambda member: member.rank)
    if own not in present:
        late = f"rank {own.rank} on {own.host} came after the others had stopped waiting"
        advice = "Raise --wait, and check that RANK and WORLD_SIZE fit the number of processes."
        return print_findings([*amiss, Finding(Level.PROBLEM, late, advice)])
    findings = [finding for finding in install if finding.level is Level.OK]
    findings += [*merge_installs(installs), *judge_check_ins(present, options.wait)]
    members = list({member.rank: member for member in present}.values())
    if len(members) == len(present):  # Two processes with the same rank would mix up the trials.
        findings += _Trials(meeting, own, members, options).run()
    healthy = all(finding.level is not Level.PROBLEM for finding in findings)
    speaker = present[0]
    if own == speaker:
        print_findings(findings)
    elif own == next(member for member in present if member.host == own.host):
        # One rank of each host repeats the problems, because each host has its own log.
        print_findings(finding for finding in findings if finding.level is Level.PROBLEM)
    meeting.leave(len(present))
    return healthy


@dataclass
class _Trials:
    """Runs this rank's part in the trials of pairs."""

    meeting: Meeting
    own: Member
    members: list[Member]
    options: Options

    def run(self) -> Iterator[Finding]:
        chosen = self.options.backend
        for backend in [chosen] if chosen else DOCTOR_PAIR:
            able = [each for each in self.members if backend == "gloo" or each.gpu is not None]
            if not able:
                level = Level.PROBLEM if chosen else Level.NOTE
                yield Finding(level, "NCCL was not tried: no rank has a GPU and a torch with NCCL")
            elif any(waves := plan_waves(backend, able)):
                yield from self._try_backend(backend, able, waves)

    def _try_backend(
        self, backend: str, able: list[Member], waves: list[list[Pair]]
    ) -> Iterator[Finding]:
        rank, limit = self.own.rank, self.options.pair_time(backend)
        tried = [pair for wave in waves for pair in wave]
        if speaks := self.own == self.members[0]:
            say(f"Trying {counted(len(tried), 'pair')} on {backend}, up to {limit:g} s each...")
        # Each wave (the pairs tried at once) has a fixed time slot, so that ranks stay in step.
        start, slot = time.monotonic(), limit + DOCTOR_SLACK
        failures: list[Failure] = []
        for at, wave in enumerate(waves):
            patience = max(start + at * slot - time.monotonic(), 0) + DOCTOR_SLACK
            peers = [sum(pair) - rank for pair in wave if rank in pair]
            ready = self.meeting.meet(f"{backend}/wave/{at}", peers, patience) if peers else []
            for failure in self._run_wave(backend, peers, ready):
                failures.append(failure)
                # We print each failure now, because the report may be minutes away.
                if speaks and at + 1 < len(waves):
                    say(f"Round {at + 1} of {len(waves)}: {failure}")
        patience = max(start + len(waves) * slot - time.monotonic(), 0) + DOCTOR_SLACK
        sent = self.meeting.gather(
            f"{backend}/results", [rank, failures], len(self.members), patience
        )
        results = {sender: [Failure(*each) for each in found] for sender, found in sent}
        return judge_pairs(backend, able, tried, results)

    def _run_wave(self, backend: str, peers: list[int], ready: list[int]) -> Iterator[Failure]:
        rank, limit = self.own.rank, self.options.pair_time(backend)
        for peer in set(peers) - set(ready):
            yield Failure(rank, peer, ABSENT, "it did not come", timed_out=True)
        with contextlib.ExitStack() as cleanup:
            probes = (partial(probe, self.meeting, backend, self.own, it, limit) for it in ready)
            trials = [cleanup.enter_context(Child(each, limit)) for each in probes]
            for peer, trial in zip(ready, trials, strict=True):
                outcome = trial.outcome()
                if self.options.verbose and outcome.log:
                    say(f"rank {rank} with rank {peer}:\n{outcome.log}", stream=sys.stderr)
                if failure := failure_of(outcome, rank, peer):
                    yield failure
