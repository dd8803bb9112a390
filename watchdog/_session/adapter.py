"""The interface through which the hooks reach the native or the basic adapter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from .._hooks.patches import Patches
    from .settings import Settings


class Adapter:
    """Reports torch.distributed's collectives to the C++ core. This base class reports none."""

    # If this is false, groups outside the default process group cannot be watched.
    sees_every_call = False

    def configure(self, settings: Settings) -> None:
        """Takes the settings of each enable(), after the extension has started."""

    def install(self, patches: Patches) -> None:
        """Installs the hooks that only this adapter needs."""

    def stop(self) -> None:
        """Stops watching, at disable() or at the process's exit."""

    def watch(
        self, group: ProcessGroup, rank: int, members: Sequence[int], *, is_new: bool
    ) -> None:
        """Starts to watch a group. A group that is not new may have made calls before enable()."""

    def note_gpu(self, index: int) -> None:
        """Notes that a communicator is about to be set up on this GPU."""

    def close(self, group: ProcessGroup, whole_world: bool) -> list[int]:
        """Announces a group's shutdown. Returns ids to pass to native.leave() once that is over."""
        return []

    def shut_down(
        self, group: ProcessGroup, original: Callable[[ProcessGroup], None], *, is_watched: bool
    ) -> None:
        """Shuts a closed group down. `original` is torch's ProcessGroup.shutdown."""
        original(group)

    def forget_world(self) -> None:
        """Drops all groups, because the default group has been destroyed."""

    def catch_up(self) -> None:
        """Brings this rank's count of calls up to date, before it tells the others that it ends."""

    def explain(self, error: BaseException) -> bool:
        """Looks for the cause of a backend's fatal error. Returns whether it printed a verdict."""
        return False

    def fence(self) -> str | None:
        """Waits for all collectives so far. Returns the report as JSON if one has failed."""
        return None

    def torchs_text(self) -> str:
        """Returns the words of torch's own error, to add to ours when we interrupt a thread."""
        return ""
