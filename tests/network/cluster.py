"""Puts each rank of a harness job on a host of its own, and breaks the network from inside.

Gloo and the watchdog's channel get a subnet each, so that a fault can hit the channel alone: Gloo
uses the address of the host's name, and the channel the address that leads to the store.
"""

import ctypes
import json
import os
import signal
import subprocess

import torch.distributed as dist

import watchdog
from harness.order import meet, wait_until
from hosts import INTERFACE

CHANNEL_SUBNET = "10.77.0.0/24"
_NEW_MOUNTS, _NEW_PIDS = 0x20000, 0x20000000
_SIGNAL_AT_PARENTS_DEATH = 1


def channel_address(host):
    return f"10.77.0.{host + 1}"


def gloo_address(host):
    return f"10.78.0.{host + 1}"


def prepare(hosts):
    """Returns what `move_to` needs to know of each host."""
    names = "".join(f"{gloo_address(at)} {hosts[at].name}\n" for at in range(len(hosts)))
    for at in range(len(hosts)):
        hosts[at].ip(f"address add {gloo_address(at)}/24 dev {INTERFACE}")
        hosts[at].hosts_file.write_text(f"127.0.0.1 localhost\n{names}")
    return [(hosts[at].pid, str(hosts[at].hosts_file)) for at in range(len(hosts))]


def command(*argv, input=None):
    subprocess.run(argv, input=input, text=True, check=True, timeout=30)


def move_to(place):
    """Goes on as a process of that host, which like a real one cannot see the others' pids."""
    holder, hosts_file = place
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in ("net", "uts"):
        with open(f"/proc/{holder}/ns/{kind}") as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    assert libc.unshare(_NEW_MOUNTS | _NEW_PIDS) == 0, os.strerror(ctypes.get_errno())
    for _ in range(2):  # Twice, because pid 1 cannot signal itself.
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256)
        libc.prctl(_SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)
    command("mount", "--make-rprivate", "/")
    command("mount", "--bind", hosts_file, "/etc/hosts")
    command("mount", "-t", "proc", "proc", "/proc")
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ["MASTER_ADDR"] = channel_address(0)


def start(**settings):
    """Makes the default group, and returns once the channel links all ranks."""
    watchdog.enable()
    dist.init_process_group("gloo")
    wait_until(is_linked)
    watchdog.enable(**settings)  # Only now: a short timeout holds for init_process_group too.
    meet("linked")


def is_linked():
    ranks = (watchdog.status() or {}).get("ranks", [])
    return sum(rank["state"] not in ("unknown", "lost") for rank in ranks) == dist.get_world_size()


def coordinator():
    """The rank that coordinates, while there is one rank on each host."""
    store = dist.distributed_c10d._get_default_store().underlying_store
    _, (address, *_) = json.loads(store.get("collective_watchdog/1/1/invitation"))
    return [channel_address(host) for host in range(dist.get_world_size())].index(address)


def cut_off_from(hosts):
    """What this host sends to those hosts is lost without a word."""
    for address in (find(host) for host in hosts for find in (channel_address, gloo_address)):
        nobody = ["lladdr", "02:00:00:00:ff:ff", "nud", "permanent"]
        command("ip", "neigh", "replace", address, "dev", INTERFACE, *nobody)


def filter_channel(action):
    """Applies an nftables statement to the channel's incoming packets. None removes it."""
    rules = ["flush ruleset"]
    if action is not None:
        store = os.environ["MASTER_PORT"]
        rules += [
            "add table ip test",
            "add chain ip test input { type filter hook input priority 0; }",
            f"add rule ip test input tcp sport {store} accept",
            f"add rule ip test input tcp dport {store} accept",
            "add rule ip test input tcp flags & rst == rst accept",
            f"add rule ip test input iif {INTERFACE} ip daddr {CHANNEL_SUBNET} {action}",
        ]
    # Never on the machine's own network, whose rules are not ours to flush.
    assert os.uname().nodename == f"host{os.environ['RANK']}"
    command("nft", "-f", "-", input="\n".join(rules) + "\n")
