"""Gathers what each rank tells the others about itself."""

import contextlib
import os
import socket
from typing import Any, NamedTuple

from .._discovery.address import address_of_interface
from .launch import Launch


class Member(NamedTuple):
    rank: int
    world_size: int
    host: str
    torch_version: str = ""
    gloo_interface: str = ""  # This reads like `eth0, 10.0.0.1`.
    interface_to_master: str = ""
    gpu: int | None = None
    gpu_id: str = ""  # The id of a GPU is the same under any CUDA_VISIBLE_DEVICES.

    def is_on_loopback(self) -> bool:
        return self.gloo_interface.partition(",")[0] == "lo"


def find_interfaces(launch: Launch) -> tuple[str, str]:
    """Returns Gloo's interface, and the one that leads to MASTER_ADDR. DNS can block this call."""
    names = _names_by_address()
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        own = [address for address, name in names.items() if name in chosen.split(",")]
        gloo = ", ".join([chosen, *own[:1]])
    else:
        address = _address_of_own_name()
        loopback = address.startswith("127.") or address == "::1"
        gloo = ", ".join(filter(None, ["lo" if loopback else names.get(address), address]))
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((launch.address, launch.port))  # This only picks a route, and sends nothing.
        return gloo, names.get(probe.getsockname()[0], "")
    return gloo, ""


def find_gpu(launch: Launch) -> tuple[int | None, str]:
    """Returns this rank's GPU and its id. Call this only in a child process: it starts CUDA."""
    import torch

    if not torch.distributed.is_nccl_available() or torch.cuda.device_count() == 0:
        return None, ""
    index = launch.local_rank % torch.cuda.device_count()
    gpu: Any = torch.cuda.get_device_properties(index)
    return index, f"{gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id} {gpu.uuid}"


def _address_of_own_name() -> str:
    """Returns the first bindable address of this host's name, or else loopback, as Gloo does."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(
            socket.gethostname(), 0, type=socket.SOCK_STREAM
        ):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0])
    return "127.0.0.1"


def _names_by_address() -> dict[str, str]:
    names = (name for _, name in socket.if_nameindex())
    return {address: name for name in names if (address := address_of_interface(name))}
