"""Chooses the one address at which this rank's channel listens."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct

_LOOPBACK = "127.0.0.1"
_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR


def choose_address(store_host: str | None, world_size: int) -> str:
    """Loopback for a job on one host; else an address by which the others already reach this one."""
    on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)
    if on_one_host or (store_host is not None and _is_loopback(store_host)):
        return _LOOPBACK
    if address := _address_of_interface(os.environ.get("GLOO_SOCKET_IFNAME", "")):
        return address
    # A host's own name often resolves to loopback there, and to its true address elsewhere.
    for host in filter(None, (store_host, socket.gethostname())):
        if (address := _source_address_for(host)) and not _is_loopback(address):
            return address
    if store_host is None:
        return _LOOPBACK  # Gloo will use the same.
    named = _address_of_interface(os.environ.get("NCCL_SOCKET_IFNAME", ""))
    return named or _address_of_interface(_interface_of_default_route()) or _LOOPBACK


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _source_address_for(host: str) -> str | None:
    """Connecting a UDP socket picks a route and sends nothing."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                address = str(probe.getsockname()[0])
                if not ipaddress.ip_address(address).is_link_local or family == socket.AF_INET:
                    return address
    return None


def _address_of_interface(names: str) -> str | None:
    """The IPv4 address of the first interface in a list such as "eth0,eth1"."""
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
