"""Unedited jobs under torchrun, set up by variables alone."""

import json
import os
import re
import socket
import sys
import uuid
from pathlib import Path

import pytest

from harness import free_port
from harness.launch import ROOT
from harness.webhook import Webhook

TRAIN = """
    import os, signal, time
    import torch, torch.distributed as dist

    # The variables hold from the start, and one rank may take seconds longer to import torch.
    os.makedirs(f"started/{{os.environ['RANK']}}", exist_ok=True)
    while len(os.listdir("started")) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.02)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for step in range(40):
        if step == 20 and rank == int(os.environ["FAULTY"]):
            {fault}
        time.sleep(0.03)
        dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture
def hook(shell):
    shell.install()
    with Webhook() as hook:
        shell.environment |= {
            "COLLECTIVE_WATCHDOG": "true",
            "COLLECTIVE_WATCHDOG_WEBHOOK": hook.url,
        }
        yield hook


def reports_of(shell):
    return [json.loads(each.read_text()) for each in shell.folder.glob("reports/*.json")]


def test_a_stall_posts_one_verdict_that_names_the_host(shell, hook):
    shell.write("train.py", TRAIN.format(fault="time.sleep(600)"))
    variables = {"COLLECTIVE_WATCHDOG_TIMEOUT": "3 s", "COLLECTIVE_WATCHDOG_TIMOUT_SCOPE": "all"}
    code, log = shell.torchrun(3, "train.py", FAULTY="1", **variables)
    assert (code, hook.events(1)) == (1, ["verdict"])
    (post,) = hook.posts
    assert post["report"]["suspect_hosts"] == [socket.gethostname()]
    assert socket.gethostname() in post["text"]
    assert uuid.UUID(post["report"]["job_id"])
    assert log.count("Is it COLLECTIVE_WATCHDOG_TIMEOUT_SCOPE?") == 1


def test_in_warn_mode_a_slow_rank_posts_a_warning_and_its_end(shell, hook):
    shell.write("train.py", TRAIN.format(fault="time.sleep(4)"))
    variables = {"COLLECTIVE_WATCHDOG_ACTION": "WARN", "COLLECTIVE_WATCHDOG_WARN_AFTER": "2s"}
    code, _ = shell.torchrun(2, "train.py", FAULTY="1", **variables)
    # On a busy machine the exit takes over 2 s too, and is warned of afterwards.
    assert (code, hook.events(2)[:2]) == (0, ["warning", "resolved"])


def test_a_killed_rank_is_announced_before_its_neighbours_are_ended(shell, hook):
    shell.write("train.py", TRAIN.format(fault=KILL))
    _, log = shell.torchrun(3, "train.py", FAULTY="0")
    (report,) = reports_of(shell)
    assert (report["cause"], report["suspects"]) == ("lost", [0])
    assert "watchdog: rank 0 was killed by SIGKILL (pid" in log
    assert hook.events(1) == ["verdict"]


def test_ranks_under_another_agent_name_the_killed_rank_and_not_its_neighbour(shell, hook):
    shell.write("train.py", TRAIN.format(fault=KILL))
    options = ("-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2")
    options += ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    agents = [
        shell.start(*options, f"--node-rank={node}", "train.py", FAULTY="3") for node in range(2)
    ]
    survivors, _ = (shell.finish(agent)[1] for agent in agents)
    assert "watchdog.PeerError: rank 3 was killed by SIGKILL" in survivors
    assert [report["suspects"] for report in reports_of(shell)] == [[3]]
    assert hook.events(1) == ["verdict"]


@pytest.fixture
def small_cgroup():
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    version_1 = "memory" in own
    folder = Path(f"/sys/fs/cgroup/memory{own['memory']}" if version_1 else "/sys/fs/cgroup")
    folder /= f"watchdog-test-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs a cgroup of its own")
    try:
        limit = folder / ("memory.limit_in_bytes" if version_1 else "memory.max")
        if not limit.exists():
            pytest.skip("needs the memory controller")
        limit.write_text(str(600 << 20))
        yield folder
    finally:
        folder.rmdir()


def test_a_kill_for_memory_is_called_one(small_cgroup, shell, hook):
    enter = f"""
        import os
        if os.environ["RANK"] == "1":
            open("{small_cgroup}/cgroup.procs", "w").write(str(os.getpid()))
    """
    shell.write("train.py", enter, TRAIN.format(fault="torch.ones(1 << 29)"))
    _, log = shell.torchrun(2, "train.py", FAULTY="1")
    words = "rank 1 was killed by SIGKILL when its cgroup ran out of memory"
    assert words in log
    assert words in reports_of(shell)[0]["message"]
    assert hook.events(1) == ["verdict"]


def test_the_manuals_steps_lead_from_warn_mode_to_a_drained_host(shell):
    section = (ROOT / "docs/production.md").read_text().split("## Roll it out")[1].split("\n## ")[0]
    warn, count, let_raise, drain = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    shell.install()
    shell.write("train.py", TRAIN.format(fault=KILL))
    shell.write("drain_hosts.py", (ROOT / "examples/drain_hosts.py").read_text())
    shell.write("bin/scontrol", '#!/bin/sh\necho "$@" >> drained\n')
    (shell.folder / "bin/scontrol").chmod(0o755)
    again = "SLURM_JOB_ID=2 " + warn.splitlines()[-1]
    wait = "for _ in $(seq 100); do [ -s drained ] || sleep 0.1; done"
    script = "\n".join((f"{drain.strip()} &", warn, count, let_raise, again, wait))
    address = f"127.0.0.1:{free_port()}"
    path = os.pathsep.join((f"{shell.folder}/bin", os.path.dirname(sys.executable), os.defpath))
    variables = {"ADDRESS": address, "HOOK_URL": f"http://{address}/", "SHARED": str(shell.folder)}
    variables |= {"PATH": path, "FAULTY": "1", "SLURM_JOB_ID": "1", "PET_STANDALONE": "1"}
    variables |= {"PET_LOCAL_ADDR": "127.0.0.1", "SCRIPT": script}
    _, log = shell.python("-c", "import os; os.system(os.environ['SCRIPT'])", **variables)
    host = socket.gethostname()
    assert f"Counter({{('lost', '{host}'): 1}})" in log
    drained = (shell.folder / "drained").read_text()
    assert drained == f"update nodename={host} state=drain reason=hangs\n"
