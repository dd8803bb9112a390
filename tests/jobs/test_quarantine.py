"""What NCCL's abort has spoiled stays where it is."""

import atexit
import contextlib
import ctypes
import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import watchdog
from harness import (
    assert_healthy,
    assert_told,
    check_sum,
    folder,
    free_port,
    ones,
    own_gpu,
    warm_up,
)
from harness.order import hang, meet, post, time_out_soon, wait_for, wait_until
from harness.within import ranks_heard

GOOD = [1.0] * 4


def spoil(rank, group=None):
    """Returns weights that a step has overwritten with the output of an aborted call."""
    weights, gradient = ones(), ones()
    warm_up(group)
    with pytest.raises(watchdog.MismatchError):
        dist.broadcast(gradient, 1, group=group) if rank else dist.all_reduce(gradient, group=group)
        weights.copy_(gradient)
        torch.cuda.synchronize()
        hang()
    return weights


def allowed(attempts):
    """The names of the attempts that were not refused."""
    names = []
    for name, attempt in attempts.items():
        try:
            attempt()
            names.append(name)
        except watchdog.MismatchError as error:
            assert "last checkpoint is intact" in str(error)
    return names


def contents(top):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(top).rglob("*")}


def dump(value, path):
    with open(path, "wb") as file:
        pickle.dump(value, file)


def on_a_thread(function):
    return ThreadPoolExecutor().submit(function).result()


def test_no_data_leaves_the_gpu(run_nccl):
    def job(rank):
        other, on_host = dist.new_group(), dist.new_group(backend="gloo")
        check_sum(other)
        pinned = torch.zeros(4).pin_memory()
        weights = spoil(rank)
        escaped = allowed(
            {
                "cpu": weights.cpu,
                "item": weights[0].item,
                "tolist": weights.tolist,
                "numpy": lambda: weights.numpy(force=True),
                "pinned": lambda: pinned.copy_(weights, non_blocking=True),
                "foreach": lambda: torch._foreach_copy_([pinned], [weights]),
                "storage": weights.untyped_storage().cpu,
                "pickle": lambda: pickle.dumps(weights),
                "pinned as numpy": pinned.numpy,
                "to a process": lambda: ForkingPickler.dumps(pinned),
                "thread": lambda: on_a_thread(weights.cpu),
                "another group": lambda: dist.all_reduce(weights, group=other),
                "gloo": lambda: dist.all_reduce(weights, group=on_host),
            }
        )
        dist.all_reduce(flag := torch.ones(1), group=on_host)
        return escaped, pinned.tolist(), flag.item()

    ranks = run_nccl(job, ranks=2)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[[], [0] * 4, 2]] * 2


def test_every_save_is_refused_before_it_touches_a_file(run_nccl):
    def job(rank):
        from torch import save

        Path(f"own{rank}/sharded").mkdir(parents=True)
        os.chdir(f"own{rank}")
        host, on_host = torch.ones(4), dist.new_group(backend="gloo")
        save(host, "last.pt")
        save(host, "step_2")
        Path("state").write_text("step 3")
        dcp.save({"weights": host}, checkpoint_id="sharded", no_dist=True)
        before = contents(".")
        spoil(rank)
        attempts = {
            "over": lambda: save(host, "last.pt"),
            "new": lambda: save(host, "new"),
            "legacy": lambda: save(host, "new", _use_new_zipfile_serialization=False),
            "buffer": lambda: save(host, io.BytesIO()),
            "archive": lambda: torch._C.PyTorchFileWriter("last.pt"),
            "numpy": lambda: np.save("new", host.numpy()),
            "dcp": lambda: dcp.save({"weights": host}, checkpoint_id="new", no_dist=True),
            "async": lambda: dcp.async_save(
                {"weights": host}, checkpoint_id="new", process_group=on_host
            ),
            "open": lambda: Path("state").write_bytes(b""),
            "update": lambda: Path("state").open("r+b").close(),
            "truncate": lambda: os.truncate("state", 0),
            "replace": lambda: os.replace("state", "last.pt"),
            "rotate": lambda: os.rename("last.pt", "older.pt"),
            "remove": lambda: os.remove("last.pt"),
            "remove without a suffix": lambda: os.remove("step_2"),
            "in a new folder": lambda: (os.makedirs("step/3"), save(host, "step/3/model.pt")),
            "pickle": lambda: dump(host, "step_3.pkl"),
            "rmtree": lambda: shutil.rmtree("sharded"),
        }
        with contextlib.suppress(ImportError):
            from safetensors.torch import save_file

            attempts["safetensors"] = lambda: save_file({"weights": host}, "last.pt")
        with contextlib.suppress(ImportError):
            import h5py

            attempts["hdf5"] = lambda: h5py.File("state", "w")
        return allowed(attempts), contents(".") == before

    ranks = run_nccl(job, ranks=2)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [[[], True]] * 2


def test_a_refused_save_leaves_the_series_of_checkpoints_as_it_was(run_nccl):
    def job(rank):
        def save(name, read):
            Path(name).mkdir(exist_ok=True)
            Path(name, "config.json").write_text("{}")
            torch.save(read(), f"{name}/model.pt")
            Path(name, "DONE").touch()

        Path(f"own{rank}").mkdir()
        os.chdir(f"own{rank}")
        save("step_1", ones)
        Path("step_1/save.lock").touch()
        weights = spoil(rank)
        os.remove("step_1/save.lock")
        before = contents(".")
        attempts = {
            "settings first": lambda: save("step_2", lambda: weights),
            "refused as it reads": lambda: save("step_3", weights.cpu),
            "raw bytes": lambda: (Path("step_4.bin").write_bytes(b""), weights.cpu()),
            "remove the mark": lambda: os.remove("step_1/DONE"),
            "move the settings": lambda: os.rename("step_1/config.json", "step_1/config.old"),
        }
        outcome = allowed(attempts), sorted(contents(".").keys() ^ before.keys())
        with open("step_3/why.log", "a") as log:
            log.write("The job may still use a folder that it has made.")
        return outcome

    assert [rank.value for rank in run_nccl(job, ranks=2)] == [[[], []]] * 2


def test_a_runs_folder_keeps_its_new_files_though_an_earlier_run_has_the_same(run_nccl):
    def job(rank):
        earlier, current = Path(f"own{rank}/run_1"), Path(f"own{rank}/run_2")
        for each in (earlier, current):
            each.mkdir(parents=True)
            (each / "settings.yaml").write_text("rate: 1")
        torch.save(ones(), earlier / "model.pt")
        (earlier / "metrics.csv").write_text("loss")
        weights = spoil(rank)
        (current / "metrics.csv").write_text("loss")
        return allowed({"read": weights.cpu}), sorted(os.listdir(current))

    kept = [[], ["metrics.csv", "settings.yaml"]]
    assert [rank.value for rank in run_nccl(job, ranks=2)] == [kept] * 2


def test_a_distributed_checkpoint_whose_data_are_written_gets_its_metadata(run_nccl):
    def job(rank):
        class LateWriter(dcp.FileSystemWriter):
            def finish(self, metadata, results):
                post(f"written{rank}")
                spoiled.wait()
                super().finish(metadata, results)

        path, spoiled, state = f"last{rank}", threading.Event(), {"weights": torch.zeros(4)}
        dcp.save({"weights": torch.zeros(2)}, checkpoint_id=path, no_dist=True)
        saving = ThreadPoolExecutor().submit(
            dcp.save, {"weights": torch.ones(4)}, storage_writer=LateWriter(path), no_dist=True
        )
        wait_for("written0", "written1")
        spoil(rank)
        spoiled.set()
        saving.result()
        dcp.load(state, checkpoint_id=path, no_dist=True)
        return state["weights"].tolist()

    assert [rank.value for rank in run_nccl(job, ranks=2)] == [GOOD] * 2


def test_logs_and_new_files_stay_writable(run_nccl):
    def job(rank):
        log, note = Path(f"train{rank}.txt"), Path(f"note{rank}.json")
        log.write_text("before\n")
        spoil(rank)
        with log.open("a") as file:
            file.write("after\n")
        for text in ("first", "second"):
            note.write_text(text)
        note.rename(moved := Path(f"moved{rank}.json"))
        moved.write_text("third")
        Path(os.devnull).write_text("nothing")
        (crash := Path(f"crash{rank}")).mkdir()
        assert not allowed({"save": lambda: torch.save(1, crash / "model.pt")})
        (crash / "why.txt").write_text("a hang")
        return log.read_text(), moved.read_text()

    assert [rank.value for rank in run_nccl(job, ranks=2)] == [["before\nafter\n", "third"]] * 2


@pytest.mark.parametrize("waits_on", [None, "event", "stream", "device"])
def test_a_copy_that_is_blocked_at_the_abort_returns_no_garbage(run_nccl, waits_on):
    def job(rank):
        def copy():
            torch.cuda.set_device(device)
            wait_for(f"queued{rank}")
            outcome.extend(allowed({"copy": stage if waits_on else values.cpu}))

        def stage():
            pinned.copy_(values, non_blocking=True)
            stream = torch.cuda.current_stream()
            waits = {"event": stream.record_event(), "stream": stream, "device": torch.cuda}
            waits[waits_on].synchronize()

        device, values, outcome = own_gpu(), ones(), ["started"]
        pinned = torch.zeros(4).pin_memory()
        warm_up()
        watchdog.enable(timeout=1.5)
        if rank == 1:
            hang()
        (thread := threading.Thread(target=copy)).start()
        with contextlib.suppress(watchdog.StallError):
            dist.all_reduce(values)
            post(f"queued{rank}")
            hang()
        thread.join()
        return outcome

    rank, _ = run_nccl(job, ranks=2)
    assert rank.value == ["started"]
    assert "refused to read from the GPU" in rank.log


def test_a_wait_for_the_gpu_can_still_be_compiled(run_nccl):
    def job(rank):
        @torch.compile(backend="eager", fullgraph=True)
        def step(values):
            torch.cuda.synchronize()
            torch.cuda.current_stream().synchronize()
            return values + 1

        return step(torch.ones(1)).item()

    assert run_nccl(job, ranks=1)[0].value == 2


def test_only_a_replacement_of_the_failed_group_ends_the_quarantine(run_nccl):
    def job(rank):
        def init(backend, name):
            dist.init_process_group(
                backend, store=dist.PrefixStore(name, store), rank=rank, world_size=2
            )

        def note(name):
            ends.extend(allowed({name: lambda: torch.save(torch.ones(4), f"{name}{rank}")}))

        store, ends = dist.FileStore("store", 2), []
        init("nccl", "first")
        spoil(rank)
        dist.destroy_process_group()
        note("destroyed")
        init("gloo", "host")
        note("on gloo")
        meet("connected")  # Gloo's set-up fails on a rank whose peer has already closed the group.
        dist.destroy_process_group()
        init("nccl", "second")
        note("replaced")
        group = dist.new_group()
        spoil(rank, group)
        dist.destroy_process_group(group)
        note("subgroup destroyed")
        check_sum(dist.new_group())
        note("subgroup replaced")
        return ends

    ranks = run_nccl(job, ranks=2, init=None)
    assert_healthy(ranks)
    assert [rank.value for rank in ranks] == [["replaced", "subgroup replaced"]] * 2


@pytest.mark.whole_exit
def test_the_quarantine_outlives_disable_and_holds_in_exit_hooks(run_nccl):
    def job(rank):
        def at_exit():
            attempts = {"cpu": weights.cpu, "save": lambda: torch.save(1, f"late{rank}")}
            print("allowed at exit:", allowed(attempts))

        atexit.register(at_exit)
        watchdog.enable()
        weights = spoil(rank)
        if rank == 0:
            watchdog.disable()

    assert all("allowed at exit: []" in rank.log for rank in run_nccl(job, ranks=2, enable=None))


def test_a_job_that_lifts_the_quarantine_goes_on_with_its_other_groups(run_nccl):
    def job(rank):
        spoil(rank, group := dist.new_group())
        watchdog.lift_quarantine()
        with pytest.raises(watchdog.MismatchError):
            check_sum(group)  # The old error does not bring the quarantine back.
        warm_up()
        torch.save(ones(), f"last{rank}.pt")
        return torch.load(f"last{rank}.pt").tolist()

    assert [rank.value for rank in run_nccl(job, ranks=2)] == [GOOD] * 2


def test_a_stalled_rank_cannot_put_a_newer_shard_beside_the_others(run_nccl):
    def job(rank):
        warm_up()
        watchdog.enable(timeout=1)
        try:
            hang() if rank else check_sum()
        finally:
            torch.save(torch.ones(4), f"shard{rank}.pt")

    assert [rank.error for rank in run_nccl(job, ranks=2)] == ["StallError"] * 2
    assert list(run_nccl.folder.glob("shard*")) == []


def test_with_action_exit_nothing_unwinds(run):
    def job(rank):
        atexit.register(post, "unwound")
        warm_up()
        try:
            values = ones()
            dist.broadcast(values, 1) if rank else dist.all_reduce(values)
            values.tolist()
            hang()
        finally:
            post("unwound")

    ranks = run(job, ranks=2, enable={"action": "exit"})
    assert [rank.code for rank in ranks] == [75, 75]
    assert_told(ranks, run.folder, cause="mismatch")
    assert not (run.folder / "unwound.event").exists()


LOSE_THE_SIGNAL = {
    "blocked": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG]),
    "replaced": lambda: signal.signal(signal.SIGURG, lambda *_: None),
    "replaced natively": lambda: ctypes.CDLL(None).signal(signal.SIGURG, ctypes.c_void_p(1)),
}


@pytest.mark.parametrize("how", LOSE_THE_SIGNAL)
def test_a_rank_that_cannot_be_interrupted_exits_without_an_abort(run_nccl, how):
    def job(rank):
        if rank == 0:
            LOSE_THE_SIGNAL[how]()
        warm_up()
        watchdog.enable(timeout=1)
        if rank == 1:
            hang()
        dist.all_reduce(ones())
        torch.cuda.synchronize()
        os._exit(99)

    ranks = run_nccl(job, ranks=2)
    assert [rank.code for rank in ranks] == [75, 1]
    assert "main thread cannot be interrupted" in ranks[0].log


UNDER_GEVENT = """
from gevent import monkey
monkey.patch_all()
import os, sys, time, torch, torch.distributed as dist, watchdog
watchdog.enable()
rank, device = int(os.environ["RANK"]), "cuda" if sys.argv[1] == "nccl" else "cpu"
if device == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group(sys.argv[1])
dist.all_reduce(values := torch.ones(4).to(device))
values.tolist()
watchdog.enable(timeout=1)
time.sleep(600 * rank)
dist.all_reduce(values)
if device == "cuda":
    torch.cuda.synchronize()
os._exit(99)
"""


@pytest.mark.standin
def test_under_gevent_every_rank_is_told_and_none_runs_on(run, tmp_path):
    pytest.importorskip("gevent")
    env = run.backend.environment() | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"WORLD_SIZE": "2", "FAKE_DIR": str(tmp_path), "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    env["COLLECTIVE_WATCHDOG_REPORT_DIR"] = str(tmp_path)
    command = ["timeout", "-s", "KILL", "120", sys.executable, "-c", UNDER_GEVENT, run.backend.name]
    ranks = [
        subprocess.Popen(command, env=env | {"RANK": it, "LOCAL_RANK": it}, stderr=subprocess.PIPE)
        for it in "01"
    ]
    logs = [rank.communicate()[1].decode() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [75 if run.backend.name == "nccl" else 1, 75], (
        logs
    )
    assert all("watchdog.StallError: rank 1" in log for log in logs)


def hand_made_group(member):
    store = dist.FileStore(str(folder() / "sync.store"), 2)
    group = dist.ProcessGroup(store, member, 2)
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    backend = dist.ProcessGroupNCCL(store, member, 2, dist.ProcessGroupNCCL.Options())
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
    return group


@pytest.mark.standin
def test_no_rank_aborts_while_a_call_to_a_hand_made_group_is_queued(run_nccl):
    def job(rank):
        """Processes 0 and 1 train, and 0 sends the weights to process 2."""
        if rank < 2:
            dist.init_process_group("nccl", world_size=2)
            warm_up()
        if rank != 1:
            os.environ["LOCAL_RANK"] = str(rank // 2)
            torch.cuda.set_device(rank // 2)
            sync, weights = hand_made_group(rank // 2), ones()
            sync.broadcast(weights, 0).wait()
            weights.tolist()
        meet()
        if rank == 2:
            sync.broadcast(weights, 0).wait()
            post("receiving")
            torch.cuda.synchronize()
            post("received")
        elif rank == 1:
            wait_for("sending", "receiving")
            dist.broadcast(ones(), 1)
        else:
            dist.all_reduce(weights)
            sync.broadcast(weights, 0).wait()
            post("sending")
        hang()

    ranks = run_nccl(job, init=None, gone=[2], env={"FAKE_ABORT_RELEASES_PEERS": "1"})
    assert [rank.code for rank in ranks[:2]] == [75, 75]
    assert all("that the watchdog cannot tell" in rank.log for rank in ranks[:2])
    assert not (run_nccl.folder / "received.event").exists()


@pytest.mark.standin
def test_no_rank_aborts_a_call_that_a_rank_without_the_watchdog_may_be_in(run_nccl):
    def job(rank):
        if rank != 2:
            watchdog.enable()
        dist.init_process_group("nccl")
        warm_up()
        if rank == 0:
            wait_until(lambda: watchdog.status()["ranks"][1]["state"] != "unknown")
        meet()
        dist.broadcast(ones(), 1) if rank == 1 else dist.all_reduce(ones())
        torch.cuda.synchronize()
        post("returned")

    ranks = run_nccl(job, enable=None, init=None, gone=[2], env={"FAKE_ABORT_RELEASES_PEERS": "1"})
    assert [rank.code for rank in ranks[:2]] == [75, 75]
    assert not (run_nccl.folder / "returned.event").exists()


def start_with_rank_0_coordinating(rank):
    """Also leaves the pid with which the other rank can wake this one."""
    dist.init_process_group("nccl")
    wait_for(*["coordinating"] * rank)
    watchdog.enable()
    post("coordinating")
    wait_until(lambda: ranks_heard() == 2)
    warm_up()
    (folder() / f"pid{rank}").write_text(str(os.getpid()))


@pytest.mark.standin
@pytest.mark.parametrize("frozen", [0, 1], ids=["coordinator", "follower"])
def test_a_rank_that_was_frozen_during_the_abort_reads_no_garbage_when_it_wakes(run_nccl, frozen):
    def job(rank):
        start_with_rank_0_coordinating(rank)
        gradient = ones()
        time_out_soon(2)
        meet()
        if rank == frozen:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(watchdog.PeerError):
            dist.all_reduce(gradient)
            gradient.tolist()
            post("read")
        if rank != frozen:
            os.kill(int((folder() / f"pid{frozen}").read_text()), signal.SIGCONT)
        with pytest.raises(watchdog.PeerError, match="refused to"):
            torch.save(torch.ones(1), f"checkpoint{rank}.pt")

    garbage = {"FAKE_ABORT_RELEASES_PEERS": "1"}
    ranks = run_nccl(job, ranks=2, enable=None, init=None, env=garbage)
    assert ranks[1 - frozen].code == 0
    assert ranks[frozen].code in (0, 75)
    assert not (run_nccl.folder / "read.event").exists()


@pytest.mark.standin
def test_a_rank_that_wakes_after_the_abort_does_not_empty_its_checkpoint(run_nccl):
    def job(rank):
        start_with_rank_0_coordinating(rank)
        checkpoint = str(folder() / f"last{rank}.pkl")
        Path(checkpoint).write_text("good")
        time_out_soon(2)
        meet()
        with pytest.raises(watchdog.PeerError):
            if rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
                os.close(os.open(checkpoint, os.O_WRONLY | os.O_TRUNC))
                hang()
            check_sum()
        if rank == 0:
            os.kill(int((folder() / "pid1").read_text()), signal.SIGCONT)
        meet("handled")

    ranks = run_nccl(job, ranks=2, enable=None, init=None)
    assert (run_nccl.folder / "last1.pkl").read_text() == "good"
    assert [rank.code for rank in ranks] == [0, 0]
