"""Connects a rank to its host's reader of devices. The first rank to come starts that program."""

import contextlib
import hashlib
import importlib.util
import os
import socket
import struct
import subprocess
import sys
import time

from .._base import durations

DRIVER = "/dev/nvidiactl"
_ATTEMPTS = 3
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# This imports the server without the package's __init__ and without site, so that it starts fast.
_PROGRAM = """import sys, types
package = sys.modules["collective_watchdog"] = types.ModuleType("collective_watchdog")
package.__path__ = sys.argv[1:2]
sys.path += sys.argv[2:]
from collective_watchdog._devices.server import main
main()"""


def has_gpu_driver() -> bool:
    return os.path.exists(DRIVER) and bool(sys.executable) and not getattr(sys, "frozen", False)


def connect_to_device_reader(gpu: str) -> int:
    """Connects to the host's device reader and tells it our GPU. Returns the descriptor, or -1."""
    # We retry: another rank may be about to listen, or an earlier run's reader may be exiting.
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(Exception):
            return _connect(gpu)
        time.sleep(durations.DIAL_PAUSE)
    return -1


def peer_of(connection: socket.socket) -> int | None:
    """Returns the pid at the other end, or None if that is another user's process."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", credentials)
    return int(pid) if user == os.geteuid() else None


def _address() -> str:
    """Returns the device reader's socket name, which is one per job, user and pid namespace."""
    store = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")]
    job = store if all(store) else os.getppid(), os.stat("/proc/self/ns/pid").st_ino, os.geteuid()
    return f"\0collective-devices-{hashlib.sha256(repr(job).encode()).hexdigest()[:32]}"


def _connect(gpu: str) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(durations.DEVICE_READER_START)
        with socket.socket(socket.AF_UNIX) as listener:
            is_first = _listens(listener)
            # We connect before starting the reader, because it exits when it has no rank left.
            connection.connect(_address())
            if is_first:
                _start_reader(listener)
        if peer_of(connection) is None:
            raise PermissionError("another user has taken the reader's name")
        connection.sendall(f"{gpu}\n".encode())
        if not connection.recv(1):
            raise ConnectionResetError("the reader has exited")
        connection.setblocking(True)
        return connection.detach()


def _listens(listener: socket.socket) -> bool:
    try:
        listener.bind(_address())
    except OSError:
        return False
    listener.listen()
    listener.setblocking(True)  # The job may have set a default timeout for all sockets.
    return True


def _start_reader(listener: socket.socket) -> None:
    nvml = importlib.util.find_spec("pynvml")
    folders = []
    if nvml is not None and nvml.origin is not None:
        module = os.path.dirname(nvml.origin) if nvml.submodule_search_locations else nvml.origin
        folders.append(os.path.dirname(os.path.abspath(module)))
    subprocess.run(
        [sys.executable, "-I", "-S", "-c", _PROGRAM, _PACKAGE, *folders],
        stdin=listener.fileno(),
        # A launcher would wait for the reader, if that held the rank's output open.
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        check=False,
    )
