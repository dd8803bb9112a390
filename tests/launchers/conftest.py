"""Runs real command lines, as a user would type them."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

from harness.launch import ROOT


class Shell:
    """Starts Python in one folder, and ends whatever that has left running."""

    def __init__(self, folder, environment):
        self.folder, self.executable = folder, sys.executable
        self._mark = uuid.uuid4().hex
        self.environment = environment | {
            "LAUNCHER_TEST": self._mark,
            "COLLECTIVE_WATCHDOG_REPORT_DIR": str(folder / "reports"),
            "TMPDIR": str(folder),
        }
        self._started = []
        self._prefix = []

    def write(self, name, *parts):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(map(textwrap.dedent, parts)))

    def cut_off(self):
        """From now on, each command has a network of its own with nothing but loopback."""
        self._prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        if subprocess.run([*self._prefix, "true"], capture_output=True).returncode:
            pytest.skip("needs root and `ip`, for a network namespace")
        return self

    def start(self, *arguments, **variables):
        with open(self.folder / f"{len(self._started)}.log", "w") as log:
            process = subprocess.Popen(
                [*self._prefix, sys.executable, *map(str, arguments)],
                cwd=self.folder,
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._started.append(process)
        return process

    def finish(self, process):
        """Returns its exit code and all that it printed."""
        log = self.folder / f"{self._started.index(process)}.log"
        try:
            return process.wait(280), log.read_text()
        finally:
            print(log.read_text())

    def python(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables))

    def torchrun(self, ranks, *arguments, **variables):
        launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
        return self.python(*launcher, f"--nproc-per-node={ranks}", *arguments, **variables)

    def install(self):
        """Has Python read the project's .pth file, as it does once the project is installed."""
        if "_collective_watchdog_startup" not in sys.modules:
            packaging = str(ROOT / "packaging")
            self.write("site/sitecustomize.py", f"import site; site.addsitedir({packaging!r})")
            (self.folder / "site/collective_watchdog").symlink_to(ROOT / "watchdog")
            self.environment["PYTHONPATH"] += f"{os.pathsep}{self.folder / 'site'}"

    def close(self):
        # By the mark that they inherit, because torchrun gives each rank a session of its own.
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in environ.read_bytes():
                    os.kill(int(environ.parent.name), signal.SIGKILL)
        for process in self._started:
            process.wait()


@pytest.fixture
def shell(gloo, tmp_path):
    with contextlib.closing(Shell(tmp_path, gloo.environment())) as shell:
        yield shell
