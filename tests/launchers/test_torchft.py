"""The real torchft, with its lighthouse and three replicas on Gloo."""

import importlib.util
import re

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="needs torchft")

JOB = """
    import os, signal, sys, time
    from datetime import timedelta
    import torch, torch.distributed as dist, torchft, torchft.coordination

    def train(replica, lighthouse):
        if os.environ["WATCHED"] == "1":
            import watchdog
            watchdog.enable(warn_after=2)
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(timedelta(seconds=6)), model.load_state_dict, model.state_dict,
            min_replica_size=2, rank=0, world_size=1, store_addr="127.0.0.1", store_port=store.port,
            lighthouse_addr=lighthouse, replica_id=f"replica{replica}", hostname="127.0.0.1",
            use_async_quorum=False, init_sync=False)
        optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), 0.1))
        while manager.current_step() < 8:
            optimizer.zero_grad()
            if (replica, manager.current_step()) == (1, 4):
                FAULT
            model(torch.ones(2, 4) * replica).sum().backward()
            for each in model.parameters():  # Its DDP wrapper fails an assertion after any error.
                manager.allreduce(each.grad).wait()
            optimizer.step()
        # In one write, since the replicas share a log.
        os.write(1, f"replica {replica} ended with {model.weight.sum().item():.4f}\\n".encode())
        time.sleep(1)
        os._exit(0)

    if __name__ == "__main__":
        server = torchft.coordination.LighthouseServer(
            "127.0.0.1:0", 2, join_timeout_ms=4000, heartbeat_timeout_ms=2000)
        address = "http://127.0.0.1:" + server.address().rpartition(":")[2]
        context = torch.multiprocessing.get_context("spawn")
        replicas = [context.Process(target=train, args=(each, address)) for each in range(3)]
        for each in replicas: each.start()
        for each in replicas[::2]: each.join(120)
        replicas[1].kill()
        sys.exit(any(each.exitcode != 0 for each in replicas[::2]))
"""


def train(shell, fault, watched="1"):
    shell.write("train.py", JOB.replace("FAULT", fault))
    code, log = shell.cut_off().python("train.py", WATCHED=watched)
    assert code == 0
    return log, sorted(re.findall(r"replica \d ended with \S+", log))


def test_a_stalled_replica_is_named_with_its_line_and_the_others_regroup(shell):
    log, ends = train(shell, "time.sleep(600)")
    line = JOB.splitlines().index(" " * 16 + "FAULT") + 1
    assert f"watchdog: rank 1 is still at train.py:{line}, and ranks 0, 2 have waited" in log
    assert f"watchdog: rank 1 is stuck at train.py:{line}" in log
    assert "group torchft" in log
    assert len(ends) == 2


def test_with_a_replica_killed_the_job_ends_as_it_does_without_the_watchdog(shell):
    kill = "os.kill(os.getpid(), signal.SIGKILL)"
    log, ends = train(shell, kill)
    assert "rank 1 died without a word" in log
    assert len(ends) == 2
    assert ends == train(shell, kill, watched="0")[1]
