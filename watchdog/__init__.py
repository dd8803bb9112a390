"""Turns a hung torch.distributed job into a named exception on every rank.

import watchdog
watchdog.enable()
"""

from ._alias import share_names

share_names(__name__)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._adapters.communicator import Communicator
    from ._api.control import (
        disable,
        enable,
        fence,
        is_enabled,
        last_report,
        lift_quarantine,
        status,
    )
    from ._api.section import section
    from ._api.step import step
    from ._report import Report
    from ._session.errors import (
        DeadlockError,
        HangError,
        MismatchError,
        PeerError,
        RendezvousError,
        StallError,
        TransportError,
    )

__all__ = [
    "Communicator",
    "DeadlockError",
    "HangError",
    "MismatchError",
    "PeerError",
    "RendezvousError",
    "Report",
    "StallError",
    "TransportError",
    "disable",
    "enable",
    "fence",
    "is_enabled",
    "last_report",
    "lift_quarantine",
    "section",
    "status",
    "step",
]
_HOMES = {
    "Communicator": "_adapters.communicator",
    "Report": "_report",
    "section": "_api.section",
    "step": "_api.step",
}


# Names load on first use, so that `import watchdog` is cheap and imports no torch.
def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'watchdog' has no attribute {name!r}")
    home = _HOMES.get(name, "_api.control")
    if name.endswith("Error"):
        # Torch is imported first, because under COLLECTIVE_WATCHDOG=1 that imports our errors.
        __import__("torch")
        home = "_session.errors"
    value = globals()[name] = getattr(__import__(home, globals(), level=1, fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
