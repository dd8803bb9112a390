"""The real Horovod, under its own launcher. `make test-horovod` builds it."""

import importlib.util
import json

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs Horovod")

START = """
    import os, signal, sys, time
    import torch
    import horovod.torch as hvd
    torch.set_num_threads(1)
    hvd.init()
    rank = hvd.rank()
    hvd.allreduce(torch.ones(1), name="start")
"""
ENABLE = "import watchdog; watchdog.enable(timeout=5)\n"


@pytest.fixture
def horovodrun(shell):
    def run(*parts, options=("-np", 3, "-H", "127.0.0.1:3"), **variables):
        shell.write("train.py", *parts)
        launcher = ("-m", "horovod.runner.launch", "--gloo", "--network-interface=lo", *options)
        code, log = shell.python(*launcher, shell.executable, "train.py", **variables)
        reports = [json.loads(each.read_text()) for each in shell.folder.glob("reports/*")]
        return code, log, reports

    shell.cut_off().install()
    return run


def line_of(shell, text):
    lines = (shell.folder / "train.py").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"train.py:{number}"


@pytest.mark.parametrize("how", ["before", "after", "variable"])
def test_a_rank_that_loops_before_an_allgather_is_named(shell, horovodrun, how):
    body = """
        class Flaky(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                while rank == 1 and index == 2: time.sleep(0.01)
                return torch.ones(2)

        for batch in torch.utils.data.DataLoader(Flaky()):
            hvd.allgather(batch)
    """
    parts = {"before": (ENABLE, START), "after": (START, ENABLE), "variable": (START,)}[how]
    variables = {"COLLECTIVE_WATCHDOG": "1", "COLLECTIVE_WATCHDOG_TIMEOUT": "5"}
    code, log, (report,) = horovodrun(*parts, body, **variables if how == "variable" else {})
    assert code != 0
    assert (report["cause"], report["suspects"], report["op"]) == ("stalled", [1], "all_gather")
    assert line_of(shell, "while rank == 1") in report["message"]
    assert line_of(shell, "hvd.allgather") in report["message"]
    for rank in range(3):
        assert f"[{rank}]<stderr>:watchdog.StallError: rank 1 is stuck in a DataLoader" in log


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("raise KeyError('label')", "crashed", "KeyError: 'label'"),
        ("sys.exit()", "finished", "rank 2 finished early"),
        ("hvd.allreduce(torch.ones(1), name='extra')", "deadlock", '"extra"'),
    ],
)
def test_a_proved_fault_needs_no_timeout(shell, horovodrun, fault, cause, words):
    body = f"""
        hvd.allreduce(torch.ones(1), name="loss")  # first
        if rank == 2: {fault}
        hvd.allreduce(torch.ones(1), name="loss")  # second
    """
    code, log, (report,) = horovodrun(START, body, COLLECTIVE_WATCHDOG="1")
    assert (code != 0, report["cause"]) == (True, cause)
    assert words in report["message"]
    assert line_of(shell, "# second") in report["message"]
    assert line_of(shell, "# first" if cause == "finished" else "if rank == 2") in report["message"]
    assert "[0]<stderr>:watchdog." in log


def test_healthy_patterns_finish_without_a_word(horovodrun):
    body = """
        watchdog.enable(timeout=3, warn_after=2)
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(40)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        for epoch in range(2):
            for step in range(3 + 12 * ((rank + epoch) % 3)):  # The first to join waits 5 s.
                optimizer.zero_grad()
                model(torch.ones(4, 8)).sum().backward()
                optimizer.step()
                time.sleep(0.2)
            hvd.broadcast_parameters(model.state_dict(), hvd.join())

        names = ["a", "b", "c"]
        names = names[rank:] + names[:rank]
        handles = [hvd.allreduce_async(torch.ones(1), name=name) for name in names]
        time.sleep(4)
        assert [hvd.synchronize(handle).item() for handle in handles] == [1, 1, 1]
        hvd.allgather(torch.ones(rank + 1), name="uneven")
        hvd.grouped_allreduce([torch.ones(2), torch.ones(3)], name="group")
        hvd.alltoall(torch.ones(3), name="shuffle")
        hvd.reducescatter(torch.ones(3), name="shard")
        assert hvd.allgather_object(rank, name="objects") == [0, 1, 2]
        try:
            hvd.allreduce(torch.ones(rank + 1), name="wrong")
        except Exception as error:
            assert type(error).__name__ == "HorovodInternalError" and "Mismatched" in str(error)
        pair = hvd.add_process_set([0, 2])
        if pair.included():
            hvd.allreduce(torch.ones(1), name="pair", process_set=pair)
        hvd.remove_process_set(pair)
        hvd.barrier()
        print("calls", watchdog.status()["ranks"][rank]["collectives"] > 100)
        hvd.barrier()
    """
    code, log, reports = horovodrun(ENABLE, START, body, HOROVOD_DYNAMIC_PROCESS_SETS="1")
    assert (code, reports, log.count("calls True")) == (0, [], 3)
    assert "watchdog" not in log


def test_an_elastic_job_carries_on_without_a_killed_worker(shell, horovodrun):
    shell.write("hosts.sh", "#!/bin/sh\necho localhost:2\necho 127.0.0.1:1\n")
    (shell.folder / "hosts.sh").chmod(0o755)
    body = """
        @hvd.elastic.run
        def train(state):
            while state.step < 8:
                if state.step == 4 and os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1":
                    os.kill(os.getpid(), signal.SIGKILL)
                hvd.allreduce(torch.ones(1), name="loss")
                state.step += 1
                state.commit()

        train(hvd.elastic.TorchState(step=0))
        print("ended among", hvd.size(), "watched", len(watchdog.status()["ranks"]))
        hvd.barrier()
    """
    options = ("-np", 3, "--min-np", 2, "--host-discovery-script", "./hosts.sh")
    code, log, _ = horovodrun("import watchdog; watchdog.enable()\n", START, body, options=options)
    assert (code, log.count("ended among 2 watched 2")) == (0, 2)


def test_horovods_own_error_is_still_caught_by_its_class(horovodrun):
    body = """
        from horovod.torch.mpi_ops import HorovodInternalError
        try:
            hvd.allreduce(torch.ones(rank + 1), name="skewed")
        except HorovodInternalError as error:
            print("caught", type(error).__name__, "Mismatched" in str(error))
    """
    code, log, reports = horovodrun(ENABLE, START, body)
    assert (code, log.count("caught HorovodInternalError True"), reports) == (0, 3, [])
