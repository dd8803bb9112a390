"""Reads one GPU through NVML. Each function raises if the GPU or the driver lacks its source."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from .._base import durations
from .evidence import Evidence, Read, Severity

# The severities follow the immediate actions in NVIDIA's Xid catalog: "fault" needs a reset of the
# GPU or a reboot. Any other Xid is a note, because a program's own mistake may cause it.
_XIDS: dict[int, tuple[Severity, str]] = {
    13: ("note", "an exception in a kernel"),
    31: ("note", "a kernel's access to a bad address"),
    43: ("note", "a program was stopped after a fault"),
    48: ("fault", "a double-bit ECC error"),
    62: ("fault", "its microcontroller has halted"),
    64: ("fault", "bad memory could not be remapped"),
    74: ("fault", "an NVLink error"),
    79: ("fault", "it has fallen off the bus"),
    94: ("disruption", "a contained memory error"),
    95: ("fault", "an uncontained memory error"),
    119: ("fault", "its firmware has timed out"),
    120: ("fault", "an error in its firmware"),
    140: ("fault", "an ECC error that the driver could not handle"),
}
# These are bits of nvmlClocksThrottleReasons. A busy GPU is always at its power cap, so that bit is
# left out. The last one is also set along with the two before it.
_THROTTLING = {
    0x20: "the driver finds it too hot",
    0x40: "it is too hot",
    0x80: "the power supply has applied its brake",
    0x08: "its hardware has asked for a slowdown",
}


def _open(gpu: str) -> tuple[Any, object]:
    """Returns nvidia-ml-py, and its handle for the GPU with this bus id."""
    nvml = importlib.import_module("pynvml")
    nvml.nvmlInit()
    return nvml, nvml.nvmlDeviceGetHandleByPciBusId(gpu.encode())


def watch_xids(gpu: str) -> Read:
    nvml, handle = _open(gpu)
    events = nvml.nvmlEventSetCreate()
    nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
    seen: set[int] = set()

    def read() -> Iterator[Evidence]:
        with contextlib.suppress(nvml.NVMLError):  # The wait times out once the queue is empty.
            while True:
                seen.add(nvml.nvmlEventSetWait(events, int(durations.XID_WAIT * 1000)).eventData)
        for xid in sorted(seen):
            severity, meaning = _XIDS.get(xid, ("note", ""))
            text = f"GPU {gpu} has had Xid {xid}" + f" ({meaning})" * bool(meaning)
            yield Evidence("xid", severity, gpu, text)

    return read


def watch_memory(gpu: str) -> Read:
    nvml, handle = _open(gpu)
    counter = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    at_start = nvml.nvmlDeviceGetTotalEccErrors(handle, *counter)

    def read() -> Iterator[Evidence]:
        if (new := nvml.nvmlDeviceGetTotalEccErrors(handle, *counter) - at_start) > 0:
            text = f"GPU {gpu} has had {new} uncorrected ECC error{'s' * (new > 1)} in this job"
            yield Evidence("ecc", "fault", gpu, text)

    return read


def watch_clocks(gpu: str) -> Read:
    nvml, handle = _open(gpu)

    def read() -> Iterator[Evidence]:
        try:
            reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        except nvml.NVMLError_GpuIsLost:
            yield Evidence("gpu_lost", "fault", gpu, f"the driver can no longer reach GPU {gpu}")
            return
        if why := next((text for bit, text in _THROTTLING.items() if reasons & bit), None):
            yield Evidence("throttling", "note", gpu, f"GPU {gpu} is throttled, because {why}")

    return read


def watch_links(gpu: str) -> Read:
    nvml, handle = _open(gpu)
    active = []
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(nvml.NVMLError):  # This GPU has no such link.
            if nvml.nvmlDeviceGetNvLinkState(handle, link):
                active.append(link)

    def read() -> Iterator[Evidence]:
        if down := [str(it) for it in active if nvml.nvmlDeviceGetNvLinkState(handle, it) == 0]:
            # This is no "fault" of our GPU: the link's other end, on any host, may be to blame.
            text = f"GPU {gpu} has lost NVLink {', '.join(down)}"
            yield Evidence("nvlink", "disruption", gpu, text)

    return read
