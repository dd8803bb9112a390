"""The native adapter, which sees each call of torch.distributed in torch's dispatcher."""

import sys
import weakref
from collections.abc import Callable, Sequence

from torch.distributed import ProcessGroup

from .. import _native as native
from .._base import durations
from .._hooks import cuda, models, outside_groups, replicas
from .._hooks.patches import Patches
from .._session import error_once, errors, report_missing, warn_once
from .._session.adapter import Adapter
from .._torch import private
from .._torch.flight_recorder import group_label
from .basic.adapter import BasicAdapter


class NativeAdapter(Adapter):
    """Passes torch's groups to the C++ adapter, which intercepts their calls.

    To hand us a group, torch imports a module, which fails in a `__del__` at Python's exit. Methods
    that can run then check sys.is_finalizing(). Our exit hook has already run.
    """

    sees_every_call = True

    def __init__(self) -> None:
        self._has_nccl = hasattr(native, "shut_down_nccl")  # A CPU build of torch has no NCCL.
        # Backends that we cannot intercept, such as ROCm's and XPU's, are left to Flight Recorder.
        self._fallback: Adapter = Adapter()
        self._seen_by_fence: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
        native.use_error_classes(errors)
        report_missing(native.missing_torch_names() + private.missing_names())

    def install(self, patches: Patches) -> None:
        outside_groups.install(patches)
        models.install(patches)
        replicas.install(patches)
        cuda.install(patches)

    def watch(
        self, group: ProcessGroup, rank: int, members: Sequence[int], *, is_new: bool
    ) -> None:
        # While the default group is being made, torch has none yet.
        is_default = private.DEFAULT_GROUP.get() in (None, group)
        native.watch_group(group, rank, is_default, not is_new and _may_have_made_transfers(group))
        if backends := _unwatched_backends(group):
            if not isinstance(self._fallback, BasicAdapter):
                self._fallback = BasicAdapter(only_warns=True)
            how = "not watched, because Flight Recorder does not record them"
            if self._fallback.watch_backends(group, backends, rank, members, is_new=is_new):
                how = "only read from Flight Recorder, so a hang gets a warning and no exception"
            warn_once("watchdog: calls on %s are %s", type(backends[0]).__name__, how)

    def stop(self) -> None:
        self._fallback.stop()

    def forget_world(self) -> None:
        self._fallback.forget_world()

    def catch_up(self) -> None:
        self._fallback.catch_up()

    def note_gpu(self, index: int) -> None:
        if self._has_nccl:
            native.note_device(index)

    def close(self, group: ProcessGroup, whole_world: bool) -> list[int]:
        if sys.is_finalizing():
            return []
        # The announcement makes the rank's counts of calls final, so they must be current.
        self.catch_up()
        waits = native.announce_shutdown(group, whole_world)
        return waits + self._fallback.close(group, whole_world)

    def shut_down(
        self, group: ProcessGroup, original: Callable[[ProcessGroup], None], *, is_watched: bool
    ) -> None:
        if sys.is_finalizing():
            if not native.is_in_quarantine():  # A shutdown could hang behind NCCL's abort.
                original(group)
            return
        if is_watched and native.is_draining(group):
            durations.wait_until(lambda: not native.is_draining(group), durations.BRIEF_PAUSE)
            _raise_failure(group)
        if not (self._has_nccl and native.shut_down_nccl(group)):
            original(group)
        elif is_watched:
            _raise_failure(group)

    def fence(self) -> str | None:
        if (report := native.fence()) is not None:
            return report
        for label in native.groups_not_vouched_for():
            _say_that_fence_is_blind(label)
        if private.GROUPS and not sys.is_finalizing():
            self._name_unwatched_groups()
        return None

    def _name_unwatched_groups(self) -> None:
        for group in (*private.ALL_GROUPS.get(), *outside_groups.all_groups()):
            if group in self._seen_by_fence:
                continue
            self._seen_by_fence.add(group)
            # A group without backends is a subclass, so we avoid its size(), which may block.
            if not private.backends_of(group):
                _say_that_fence_is_blind(type(group).__name__)
            elif _unwatched_backends(group) and group.size() > 1:
                _say_that_fence_is_blind(group_label(group.group_name, group.group_desc))

    def torchs_text(self) -> str:
        return native.torchs_text_for_interrupt()


def _unwatched_backends(group: ProcessGroup) -> list[object]:
    """Returns the group's backends that we do not intercept, but for torch's fake one."""
    backends = private.backends_of(group, but_for=native.watched_devices(group))
    return [each for each in backends if "Fake" not in type(each).__name__]


def _say_that_fence_is_blind(label: str) -> None:
    error_once(
        "watchdog: fence() DOES NOT PROTECT group %s: its calls cannot be compared on all of its "
        "ranks, so a step or a checkpoint after it may hold garbage.",
        label,
    )


def _may_have_made_transfers(group: ProcessGroup) -> bool:
    hook = private.recorder_hook_of(group)
    return hook is None or native.recorded_transfers(hook) != 0


def _raise_failure(group: ProcessGroup) -> None:
    if (report := native.take_failure(group)) is not None:
        raise errors.error_from(report)
