"""Chooses the one address at which this rank's watchdog listens for the others."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Callable

from .._base import durations

LOOPBACK = "127.0.0.1"
_GET_INTERFACE_ADDRESS = 0x8915  # This is the ioctl SIOCGIFADDR.
_ESTABLISHED = "01"
# A launcher gives the number of ranks on this host in one of these variables. Slurm's is a plain
# number only in a job on one host. On several, it reads like "8(x2),4".
_RANKS_ON_THIS_HOST = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def await_listener(
    host: str, port: int, limit: float, on_retry: Callable[[], object] = lambda: None
) -> None:
    """Waits until a port accepts connections, or raises the last OSError. `on_retry` may raise too.

    TCPStore retries too, but it logs a page for each failed attempt and does not say why it failed.
    """
    for _ in durations.back_off(durations.DIAL_PAUSE, limit):
        try:
            return socket.create_connection((host, port), durations.DIAL).close()
        except OSError as error:
            failure = error
        on_retry()
    raise failure


def choose_address(store: tuple[str, int] | None, world_size: int | None) -> str:
    """Returns loopback for a job on one host, and else an address that the other hosts can reach.

    `store` is the host and port of the job's store, if it has them. `world_size` is None for a
    world that the launcher knows nothing of.
    """
    if world_size is not None and _launcher_says_one_host(world_size):
        return LOOPBACK
    host, port = store or ("", 0)
    # The store's own host may call it localhost, while the others use its true name.
    if _is_loopback(host) and _address_reached_from_afar(port) is None:
        return LOOPBACK
    if address := address_of_interface(os.environ.get("GLOO_SOCKET_IFNAME", "")):
        return address
    if host and (address := _source_address_for(host)):
        return address
    # A host's own name often resolves to loopback there, and to its true address elsewhere.
    if address := _address_reached_from_afar(port) or _source_address_for(socket.gethostname()):
        return address
    if store is None:
        return LOOPBACK  # Gloo falls back to loopback here too.
    named = address_of_interface(os.environ.get("NCCL_SOCKET_IFNAME", ""))
    return named or address_of_interface(_interface_of_default_route()) or LOOPBACK


def _launcher_says_one_host(world_size: int) -> bool:
    """Returns whether all ranks are on this host, going by the innermost launcher."""
    counts = (os.environ[name] for name in _RANKS_ON_THIS_HOST if name in os.environ)
    return next(counts, None) == str(world_size)


def _address_reached_from_afar(port: int) -> str | None:
    """Returns this host's address in a connection that another host has made to `port`."""
    for table in ("tcp", "tcp6") if port else ():
        with contextlib.suppress(OSError, ValueError), open(f"/proc/net/{table}") as sockets:
            for _, here, there, state, *_ in map(str.split, sockets):
                if state == _ESTABLISHED and here.endswith(f":{port:04X}"):
                    own, peer = _decode_address(here), _decode_address(there)
                    if own != peer and not _is_loopback(own):
                        return own
    return None


def _decode_address(field: str) -> str:
    """Decodes an address from /proc/net/tcp, which has 32-bit words in native byte order."""
    words = bytes.fromhex(field.partition(":")[0])
    count = len(words) // 4
    address = ipaddress.ip_address(struct.pack(f"={count}I", *struct.unpack(f">{count}I", words)))
    return str(getattr(address, "ipv4_mapped", None) or address)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _source_address_for(host: str) -> str | None:
    """Returns the address from which we would reach `host`, unless that is loopback. Connecting a
    UDP socket picks the route, and sends nothing."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                address = str(probe.getsockname()[0])
                is_scoped = family != socket.AF_INET and ipaddress.ip_address(address).is_link_local
                if not is_scoped and not _is_loopback(address):
                    return address
    return None


def address_of_interface(names: str) -> str | None:
    """Returns the IPv4 address of the first interface in a list such as "eth0,eth1"."""
    name = os.fsencode(names.partition(",")[0].lstrip("="))
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name[:15]))
        return socket.inet_ntoa(answer[20:24])
    return None


def _interface_of_default_route() -> str:
    with contextlib.suppress(OSError), open("/proc/net/route") as routes:
        for name, destination, *_ in map(str.split, routes):
            if destination == "00000000":
                return name
    return ""
