"""The doctor, as a user starts it."""

import subprocess
import sys

from harness import free_port


def test_doctor(nccl, tmp_path, seen):
    ranks = 1 if nccl.gpus == 1 else 2
    command = ["timeout", "--kill-after=5", "50", sys.executable, "-m", "torch.distributed.run"]
    command += [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "-m", "watchdog._cli", "doctor", "--backend=nccl"]
    env = nccl.environment() | {"FAKE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    problems = [line for line in done.stdout.splitlines() if line.startswith("PROBLEM")]
    assert (problems, done.returncode) == ([], 0)
    assert ranks == 1 or "NCCL: the one pair works" in done.stdout
    seen("no problem found" + (", but one GPU has no link to try" if ranks == 1 else ""))
