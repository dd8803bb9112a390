"""Several hosts on one machine, as network namespaces joined by a bridge.

    with Hosts(3) as hosts:
        subprocess.Popen(hosts[1].command("torchrun", "--master-addr", hosts[0].address, ...))
        hosts.cut(1, 2)

Host i is called `host<i>`, has the one interface `eth0`, and can resolve the others' names. Nothing
leads out. The namespaces have no names: each is held by a process that ends when its pipe from
this one closes, so they cannot collide, and go away even if the test run is killed.
"""

import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

INTERFACE = "eth0"
_NOBODY = "02:00:00:00:ff:ff"


class _Namespace:
    def __init__(self, cleanup):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        argv = ["unshare", "--net", "--uts", "sh", "-c", "echo && exec cat"]
        holder = cleanup.enter_context(subprocess.Popen(argv, **pipes))
        cleanup.callback(holder.kill)
        if not holder.stdout.readline():
            raise subprocess.CalledProcessError(1, argv, stderr=holder.stderr.read().decode())
        self.pid = holder.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--uts"]

    def run(self, *argv, input=None):
        options = {"check": True, "capture_output": True, "text": True, "timeout": 60}
        subprocess.run([*self._enter, *argv], input=input, **options)

    def ip(self, *commands):
        self.run("ip", "-batch", "-", input="".join(f"{each}\n" for each in commands))


class Host(_Namespace):
    def __init__(self, cleanup, index, folder):
        super().__init__(cleanup)
        self.name = f"host{index}"
        self.address = f"10.77.0.{index + 1}"
        self.hosts_file = folder / self.name  # what this host sees as /etc/hosts

    def command(self, *argv):
        """The command line that runs `argv` here. It execs, so the pid is the program's own."""
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        mounted = ["unshare", "--mount", "sh", "-c", script, self.hosts_file]
        return [str(each) for each in (*self._enter, *mounted, *argv)]


class Hosts:
    """Skips the test where namespaces cannot be made. The caller reaps what it starts in them."""

    def __init__(self, count):
        self._count = count

    def __enter__(self):
        for program in ("ip", "mount", "nsenter", "unshare"):
            if shutil.which(program) is None:
                pytest.skip(f"needs `{program}` (from iproute2 or util-linux)")
        with ExitStack() as cleanup:
            try:
                self._switch = _Namespace(cleanup)
                self._switch.ip("link add switch type bridge", "link set switch up")
                self._switch.run("unshare", "--mount", "mount", "--bind", __file__, "/etc/hosts")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"needs root, to make network namespaces: {error.stderr.strip()}")
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            self._hosts = [Host(cleanup, index, folder) for index in range(self._count)]
            for host in self._hosts:
                self._plug_in(host)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def __getitem__(self, index):
        return self._hosts[index]

    def __len__(self):
        return self._count

    def cut(self, one, other):
        """Drops all packets between two hosts without a word, on open connections too."""
        for here, there in ((one, other), (other, one)):
            entry = f"{self[there].address} dev {INTERFACE} lladdr {_NOBODY} nud permanent"
            self[here].ip(f"neigh replace {entry}")

    def mend(self, one, other):
        for here, there in ((one, other), (other, one)):
            self[here].ip(f"neigh del {self[there].address} dev {INTERFACE}")

    def isolate(self, index):
        """Cuts a host off from all others."""
        self._switch.ip(f"link set {self[index].name} nomaster")

    def drop_large_packets(self, index):
        """Gives the host's port on the switch a smaller MTU than the host uses."""
        port = self[index].name
        self._switch.ip(f"link set {port} mtu 1000")
        for host in self._hosts:  # A veth lets packets of any size pass if they are still unsplit.
            host.ip(f"link set {INTERFACE} gso_max_segs 1 gso_max_size 1500")

    def _plug_in(self, host):
        self._switch.ip(
            f"link add {host.name} type veth peer name {INTERFACE} netns {host.pid}",
            f"link set {host.name} master switch up",
        )
        host.ip(
            "link set lo up",
            f"address add {host.address}/24 dev {INTERFACE}",
            f"link set {INTERFACE} up",
        )
        host.run("hostname", host.name)
        names = "".join(f"{each.address} {each.name}\n" for each in self._hosts)
        host.hosts_file.write_text(f"127.0.0.1 localhost\n{names}")
