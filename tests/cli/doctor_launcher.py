"""Starts doctors as a launcher would, by forking, so that torch is imported only once.

As a program, it reads one job from each line of stdin, and answers with one line.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import traceback
from typing import NamedTuple

from command import TIME_LIMIT, environment


class Ending(NamedTuple):
    code: int
    output: str


class Launcher:
    def __init__(self, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            env=environment(**variables),
            start_new_session=True,
            **pipes,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def run(self, variables, *options, hosts=None):
        """One doctor for each set of variables, on this host or each on one of `hosts`."""
        ranks = [
            {"variables": each, "host": hosts and hosts[at].pid, "options": list(map(str, options))}
            for at, each in enumerate(variables)
        ]
        print(json.dumps(ranks), file=self._process.stdin, flush=True)
        assert select.select([self._process.stdout], [], [], TIME_LIMIT)[0], "the doctor hangs"
        return [Ending(*each) for each in json.loads(self._process.stdout.readline())]


def job(size, address="127.0.0.1", **variables):
    """The variables of each rank."""
    from harness import free_port  # It is not on the path of this file as a program.

    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": address, "MASTER_PORT": str(free_port())}
    shared["GLOO_SOCKET_IFNAME"] = "lo"
    return [shared | {"RANK": str(rank)} | variables for rank in range(size)]


def _become_doctor(variables, host, options):
    from watchdog._cli import main

    for kind in ("net", "uts") if host else ():
        assert ctypes.CDLL(None).setns(os.open(f"/proc/{host}/ns/{kind}", os.O_RDONLY), 0) == 0
    for name, value in variables.items():
        os.environ[name] = value or ""
        if value is None:
            del os.environ[name]
    return main(["doctor", *options])


def _start(rank, output):
    if pid := os.fork():
        return pid
    try:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        os._exit(_become_doctor(**rank))
    except BaseException:
        traceback.print_exc()
    os._exit(99)


def _serve():
    import torch  # noqa: F401

    for line in sys.stdin:
        with contextlib.ExitStack() as cleanup:
            ranks = json.loads(line)
            outputs = [cleanup.enter_context(tempfile.TemporaryFile("w+")) for _ in ranks]
            pids = list(map(_start, ranks, outputs))
            codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
            texts = [os.pread(output.fileno(), 1 << 20, 0).decode() for output in outputs]
            print(json.dumps(list(zip(codes, texts, strict=True))), flush=True)


if __name__ == "__main__":
    _serve()
