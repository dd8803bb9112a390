"""Chooses which pairs of ranks to try, and when."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, count

from .._base.grouping import grouped
from .member import Member

Pair = tuple[int, int]  # The lower rank comes first.

MOST_RANKS_FOR_ALL_PAIRS = 16
MOST_PEERS = 8
_MOST_CONNECTIONS = 512  # At most this many trials, over all ranks, connect to the store at once.


def plan_waves(backend: str, members: Sequence[Member]) -> list[list[Pair]]:
    """Returns the pairs to try, in waves. The pairs of one wave are tried at the same time."""
    rounds = plan_rounds(members)
    if backend == "nccl":  # NCCL refuses two ranks on one GPU, which the check-in has reported.
        gpus = {member.rank: (member.host, member.gpu_id) for member in members}
        return [[(a, b) for a, b in pairs if gpus[a] != gpus[b]] for pairs in rounds]
    # On Gloo several rounds of pairs run at once, so that broken pairs time out together.
    step = max(1, _MOST_CONNECTIONS // len(members))
    return [list(chain(*rounds[at : at + step])) for at in range(0, len(rounds), step)]


def plan_rounds(members: Sequence[Member]) -> list[list[Pair]]:
    """Splits the chosen pairs into rounds, so that no rank is in two pairs of one round."""
    rounds: dict[int, list[Pair]] = defaultdict(list)
    busy: dict[int, set[int]] = defaultdict(set)
    for pair in _choose(members):
        taken = busy[pair[0]] | busy[pair[1]]
        free = next(at for at in count() if at not in taken)
        rounds[free].append(pair)
        for rank in pair:
            busy[rank].add(free)
    return [rounds[at] for at in sorted(rounds)]


def _choose(members: Sequence[Member]) -> list[Pair]:
    if len(members) <= MOST_RANKS_FOR_ALL_PAIRS:
        return list(combinations(sorted(member.rank for member in members), 2))
    hosts = grouped((member.host, member.rank) for member in sorted(members))
    chosen: dict[Pair, None] = {}
    peers: Counter[int] = Counter()
    for one, other in _most_telling_first(list(hosts.values())):
        pair = min(one, other), max(one, other)
        if one != other and pair not in chosen and max(peers[one], peers[other]) < MOST_PEERS:
            chosen[pair] = None
            peers.update(pair)
    return list(chosen)


def _most_telling_first(hosts: list[list[int]]) -> Iterator[Pair]:
    most = max(map(len, hosts))

    def across(distance_of: Sequence[int], shift: int) -> Iterator[Pair]:
        # Local ranks are the outer loop, or a large host would use up a small one's MOST_PEERS.
        for local in range(most):
            distance = distance_of[local % len(distance_of)]
            for at, ranks in enumerate(hosts):
                there = hosts[(at + distance) % len(hosts)]
                if local < len(ranks):
                    yield ranks[local], there[(local + shift) % len(there)]

    # A ring within each host reaches every GPU.
    for ranks in hosts:
        yield from zip(ranks, ranks[1:] + ranks[:1], strict=True)
    # A ring of hosts for each local rank tries every network card against two others.
    yield from across([1], shift=0)
    # Pairs of distant hosts try the switches. Each local rank uses another distance and card.
    half = len(hosts) // 2
    distances = range(half, 1, -max(1, (half - 1) // most))
    yield from across(distances or [1], shift=1)
