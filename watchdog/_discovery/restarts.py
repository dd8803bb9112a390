"""Gives each round of `torchrun --max-restarts` keys of its own in the store.

Torchrun's agent keeps one store for all rounds, and torch uses the same keys in each. A new rank
then reads a dead rank's address. The agents count only their own restarts, so on several nodes no
variable names the round, and the ranks have to agree on a name.
"""

import os

from torch.distributed import PrefixStore, Store

from .._base import durations
from .._session import logger
from .join import Endpoint, random_id

_KEY = "collective_watchdog/restarts"
_ALL_CAME = "all came"
CURE = (
    "If torchrun's next round fails in init_process_group, it has read this round's addresses from "
    "the store. To prevent that, call watchdog.enable() before init_process_group on every rank, "
    "or set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 and use --rdzv-backend c10d"
)

# This maps a rank's pid to the name of its restart round, or to "" if it uses torch's own keys.
_rounds: dict[int, str] = {}


def _may_restart() -> bool:
    """Returns whether torchrun may start the job again on the same store."""
    has_restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return has_restarts and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def is_unprotected() -> bool:
    """Returns whether torchrun may restart the job with this round's keys still in the way."""
    made, most = map(os.environ.get, ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"))
    return _may_restart() and made != most and os.getpid() not in _rounds


def store_of_this_round(store: Store, endpoint: Endpoint, limit: float) -> Store:
    """Returns the store for the default group. In the first round that is torch's, with no wait."""
    own = tuple(os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"))
    if not _may_restart() or own != (endpoint.host, str(endpoint.port), str(endpoint.size)):
        return store
    if os.getpid() not in _rounds:
        ours = PrefixStore(_KEY, store)
        is_restart = _is_restart(ours, endpoint)
        _rounds[os.getpid()] = _name_round(ours, endpoint, limit) if is_restart else ""
    name = _rounds[os.getpid()]
    return PrefixStore(f"round {name}", store) if name else store


def _is_restart(store: Store, endpoint: Endpoint) -> bool:
    has_been_here = store.add(f"starts/{endpoint.rank}", 1) > 1
    # A rank that joins an elastic job late has no restart on record, but the world's size changes.
    is_resized = int(store.compare_set("first size", "", str(endpoint.size))) != endpoint.size
    is_counted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return has_been_here or is_resized or is_counted or store.check(["proposal"])


def _name_round(store: Store, endpoint: Endpoint, limit: float) -> str:
    """Returns the name that all ranks agree on for this round, or "" if `limit` passes first."""
    name = (_lead if endpoint.rank == 0 else _follow)(store, endpoint, limit)
    # Only the first outcome written counts, so no rank uses a name that another has given up.
    if name and store.compare_set(f"{name}/outcome", "", "given up").decode() == _ALL_CAME:
        return name
    logger.warning(
        "watchdog: not every rank's watchdog has come to this restart within %g s, so rank %d uses "
        "the store's keys of the round before. %s",
        *(limit, endpoint.rank, CURE),
    )
    return ""


def _lead(store: Store, endpoint: Endpoint, limit: float) -> str:
    name = f"{random_id():x}"
    store.set("proposal", name)
    answers = [f"{name}/{rank}" for rank in range(1, endpoint.size)]
    pause = durations.store_pause(endpoint.size)
    if not answers or durations.wait_until(lambda: store.check(answers), pause, limit):
        store.compare_set(f"{name}/outcome", "", _ALL_CAME)
    return name


def _follow(store: Store, endpoint: Endpoint, limit: float) -> str:
    """Answers each name that rank 0 proposes, until one that we answered is decided or `limit`
    passes. A proposal left by an earlier round is already decided, or never will be."""
    answered = ""
    for _ in durations.back_off(durations.store_pause(endpoint.size), limit):
        name = store.get("proposal").decode() if store.check(["proposal"]) else ""
        is_closed = store.check([f"{name}/outcome"])
        if is_closed and name == answered:
            break
        if name and not is_closed and name != answered:
            store.set(f"{name}/{endpoint.rank}", "")
            answered = name
    return answered
