"""Delays a host's packets in user space, because many kernels lack netem."""

import fcntl
import os
import queue
import socket
import struct
import threading
import time
from pathlib import Path

from cluster import channel_address, command

from hosts import INTERFACE

TUN = "/dev/net/tun"
_SET_INTERFACE = 0x400454CA
_BARE_IP_PACKETS = 0x1001
_DEVICE = "slow"


def delay_channel(seconds):
    """From now on, what this host sends on the channel's subnet leaves that much later."""
    rank = int(os.environ["RANK"])
    assert os.uname().nodename == f"host{rank}"  # Never on the machine's own network.
    tunnel = os.open(TUN, os.O_RDWR)
    fcntl.ioctl(tunnel, _SET_INTERFACE, struct.pack("16sH22x", _DEVICE.encode(), _BARE_IP_PACKETS))
    # Bound to the real interface, it passes by the route below.
    wire = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, INTERFACE.encode())
    held = queue.SimpleQueue()

    def take():
        while packet := os.read(tunnel, 1 << 16):
            if packet[0] >> 4 == 4:
                held.put((time.monotonic() + seconds, packet))

    def send():
        while True:
            due, packet = held.get()
            time.sleep(max(0, due - time.monotonic()))
            wire.sendto(packet, (socket.inet_ntoa(packet[16:20]), 0))

    for work in (take, send):
        threading.Thread(target=work, daemon=True).start()
    for scope in ("all", INTERFACE):  # Replies now come in by another way than packets go out.
        Path(f"/proc/sys/net/ipv4/conf/{scope}/rp_filter").write_text("0")
    command("ip", "link", "set", _DEVICE, "up")
    command("ip", "route", "add", "10.77.0.0/25", "dev", _DEVICE, "src", channel_address(rank))
