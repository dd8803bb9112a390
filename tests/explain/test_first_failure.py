"""Which failure in a log came first, and whose it was."""

import json

import pytest
from explaining import command, explain
from written_logs import (
    PEER_LEFT,
    TIME_LIMIT,
    crash,
    explain_text,
    steps,
    timeout,
    torchrun_ends,
    traceback,
)

EXITS = "[INFO] [launch.py:1:main] Process {} exits successfully.\n"
ONE_DONE = "[INFO] [launch.py:1:main] dist_world_size=2\n" + EXITS.format(70)
DONE = ONE_DONE + EXITS.format(71)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (steps(3) + DONE, "none"),
        (steps(3) + "INFO] Done waiting for other agents. Elapsed: 0.1 seconds\n", "none"),
        (steps(3) + ONE_DONE, "unknown"),
        (steps(3) + EXITS.format(71), "unknown"),
        (DONE + "Segmentation fault\n", "unknown"),
        (DONE + steps(3), "unknown"),
        (steps(3), "unknown"),
        ("Why does my job stop?\n", "unknown"),
        (DONE + "mylauncher: worker exited with code 3\n", "unknown"),
        (DONE + "the request timed out\n", "unknown"),
    ],
)
def test_only_evidence_of_health_clears_a_job(tmp_path, text, cause):
    assert explain_text(tmp_path, text)[:2] == (cause, [])


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank1]:[rank1]: ",
        "10.0.0.2: [rank1]: ",
        "> [rank1]: ",
        "(Trainer pid=7, ip=10.0.0.2) [rank1]: ",
        "(Worker_TP1 pid=7) ERROR 03-01 10:00:00 [executor.py:6] ",
        "never seen <before> ~ rank=1 ~ ",
    ],
)
def test_a_traceback_is_found_behind_any_prefix(tmp_path, prefix):
    bar = " 12%|#     | 12/100 [00:10<01:13,  1.20it/s]"
    cause, suspects, message = explain_text(tmp_path, bar, traceback("KeyError: 'a'", prefix))
    assert (cause, suspects) == ("crashed", [1])
    assert "KeyError: 'a' at train.py:12" in message
    assert "job.log:7: KeyError" in message


def test_an_error_whose_text_quotes_a_frame_is_an_error(tmp_path):
    error = 'RuntimeError: overwritten. Stack trace: File "/src/model.py", line 3, in forward'
    assert explain_text(tmp_path, crash(1, error))[:2] == ("crashed", [1])


def test_a_heading_names_the_writer_of_frames_that_have_no_prefix(tmp_path):
    logged = "[2026-03-01 10:00:00 TP2] It failed: " + traceback("KeyError: 1", caught=True)
    assert explain_text(tmp_path, logged, "Received sigquit from a child\n")[:2] == ("crashed", [2])


def test_a_traceback_in_torchruns_summary_belongs_to_its_entry(tmp_path):
    inside = "  traceback : " + traceback("KeyError: 'a'", "  ", caught=True).lstrip()
    log = torchrun_ends({1: 1}, stopped=[0], first_rank=8) + inside
    assert explain_text(tmp_path, log)[:2] == ("crashed", [9])


@pytest.mark.parametrize(
    ("ending", "suspects", "headline"),
    [
        ("srun: error: a1: tasks 2-3,5: Bus error (core dumped)", [2, 3, 5], "SIGBUS"),
        ("srun: error: a1: task 1: Out Of Memory", [1], "SIGKILL"),
        (
            "mpirun noticed that process rank 0 with PID 7 on node a1 exited on signal 11",
            [0],
            "SEGV",
        ),
        ("[rank: 1] Child process with PID 7 terminated with code -9. Forcefully", [1], "SIGKILL"),
        ("ProcessExitedException: process 1 terminated with signal SIGSEGV", [1], "SIGSEGV"),
        ("['train.py', '--local_rank=3'] exits with return code = -9", [], "a process was killed"),
        ("(raylet) A worker died. Worker PID: 77 Worker exit type: SYSTEM_ERROR", [], "process 77"),
        ("run.sh: line 4: 77 Killed      python train.py", [], "process 77 was killed"),
    ],
)
def test_every_launcher_can_say_that_a_process_was_killed(tmp_path, ending, suspects, headline):
    cause, found, message = explain_text(tmp_path, steps(3), ending, "\n")
    assert (cause, found) == ("lost", suspects)
    assert headline in message.partition("\n")[0]


def test_a_task_that_runs_a_launcher_is_no_rank(tmp_path):
    log = "WORLD INFO DICT: {}\nsrun: error: a1: task 1: Killed\n"
    cause, suspects, message = explain_text(tmp_path, log)
    assert (cause, suspects, message.startswith("task 1 on a1")) == ("lost", [], True)


def test_a_process_without_a_rank_is_a_suspect_and_its_report_opens(tmp_path):
    (tmp_path / "log").write_text(traceback("KeyError: '<b>\x07'", "(Actor pid=77, ip=10.0.0.2) "))
    report = explain(tmp_path / "log", "--html", tmp_path / "page.html")
    assert (report["cause"], report["suspects"]) == ("crashed", [])
    (suspect,) = report["suspect_processes"]
    assert (suspect["rank"], suspect["host"], suspect["pid"]) == (None, "10.0.0.2", 77)
    assert "\x07" not in report["message"]
    assert "<b>" not in (tmp_path / "page.html").read_text()
    pasted = f"Here it is:\n```json\n{json.dumps(report, indent=1)}\n```\n".replace("\n ", "\n\xa0")
    for subcommand in ("show", "explain"):
        assert command(subcommand, "-", input=pasted).stdout == report["message"] + "\n"


def test_standard_input_is_read():
    assert "The first failure is at stdin:7: KeyError" in command("explain", input=crash(1)).stdout


def test_an_error_and_an_echo_without_ranks_blame_no_rank(tmp_path):
    log = traceback(PEER_LEFT), traceback("KeyError: 1"), torchrun_ends({0: 1, 1: 1})
    cause, suspects, message = explain_text(tmp_path, *log)
    assert (cause, suspects, "job.log:14: KeyError" in message) == ("crashed", [], True)


def test_an_ending_from_outside_explains_what_follows_and_not_what_came_before(tmp_path):
    cause, suspects, message = explain_text(tmp_path, TIME_LIMIT, crash(1), crash(0, PEER_LEFT))
    assert (cause, suspects) == ("unknown", [])
    assert message.startswith("the job was ended from outside (time limit)")
    assert explain_text(tmp_path, crash(1), TIME_LIMIT)[:2] == ("crashed", [1])


@pytest.mark.parametrize(
    "error",
    [
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "socket.timeout: timed out",
        "RuntimeError: the data server said: Connection reset by peer",
        "torch.distributed.DistNetworkError: The server socket has failed to listen",
        "torch.distributed.DistBackendError: NCCL error in: a.cpp:1, unhandled cuda error",
    ],
)
def test_an_error_that_only_sounds_like_an_echo_is_the_ranks_own(tmp_path, error):
    assert explain_text(tmp_path, crash(0, PEER_LEFT), crash(1, error))[:2] == ("crashed", [1])


def test_a_cuda_error_without_a_traceback_counts_under_its_global_rank(tmp_path):
    said = "[PG ID 3 PG GUID 9 Rank 0] watchdog thread terminated with exception: CUDA error: ECC\n"
    log = f"[rank6]:[E301 10:00:00.1 a.cpp:1] {said}  what():  {said}"
    assert explain_text(tmp_path, log)[:2] == ("crashed", [6])


def test_an_error_after_a_ranks_timeout_is_not_the_cause(tmp_path):
    log = timeout(0), timeout(1), crash(1, "RuntimeError: CUDA error: device-side assert")
    assert explain_text(tmp_path, *log)[1] == []


def test_a_rank_that_hears_of_a_peers_timeout_first_is_in_the_same_call(tmp_path):
    def says(rank, text):
        return f"[rank{rank}]:[E a.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] {text}\n"

    early = says(0, "ProcessGroupNCCL preparing to dump debug info.")
    own = [timeout(rank) + says(rank, "failure detected by watchdog") for rank in (0, 2)]
    without = explain_text(tmp_path, steps(2), *own)
    assert "ranks 0, 2 timed out" in without[2]
    assert explain_text(tmp_path, steps(1), early, *own) == without


def test_only_the_last_warning_before_the_failure_is_quoted(tmp_path):
    log = "a1:7:7 [0] NCCL WARN no plugin\n", "a1:7:9 [0] NCCL WARN port down\n", timeout(0)
    message = explain_text(tmp_path, *log, "a1:7:9 [0] NCCL WARN aborting\n")[2]
    assert [it in message for it in ("no plugin", "port down", "aborting")] == [False, True, False]


def test_an_error_that_the_job_outlived_is_no_failure(tmp_path):
    logged = traceback("OSError: retrying", "[default0]:", caught=True)
    log = logged, steps(9), torchrun_ends({1: -9}, stopped=[0])
    assert explain_text(tmp_path, *log)[:2] == ("lost", [1])
    assert explain_text(tmp_path, logged, torchrun_ends({0: 1}))[:2] == ("crashed", [0])


@pytest.mark.parametrize(
    "form", [{}, {"prefix": ""}, {"prefix": "", "fields": "OpType=BROADCAST, "}], ids=str
)
def test_the_rank_that_did_not_time_out_is_named_on_any_torch(tmp_path, form):
    glued = "".join(timeout(rank, **form).rstrip() for rank in (0, 1, 3))
    log = glued, "\n", torchrun_ends({0: -6, 1: -6, 3: -6}, stopped=[2])
    assert explain_text(tmp_path, *log)[:2] == ("stalled", [2])


@pytest.mark.parametrize(
    "log",
    [
        timeout(1),
        timeout(0) + timeout(2) + timeout(3),
        "dist_world_size=4\n" + timeout(0) + timeout(1),
        timeout(0, prefix="[rank0]:[rank0]:") + torchrun_ends({0: -6}, stopped=[1]),
        timeout(0) + torchrun_ends({1: -6, 0: -6}),
    ],
    ids=["one line", "an excerpt", "one of two nodes", "filtered", "aborted"],
)
def test_silence_counts_only_where_the_rank_would_be_heard(tmp_path, log):
    cause, suspects, message = explain_text(tmp_path, log)
    assert (cause, suspects, "timed out in all_reduce" in message) == ("unknown", [], True)


@pytest.mark.parametrize(
    "log",
    [
        "[rank0]:[E301 10:00:00 a.cpp:1] Received a dump signal\n" + torchrun_ends({0: -6}),
        crash(0, PEER_LEFT) + torchrun_ends({0: 1}, stopped=[1]),
    ],
    ids=["aborted for another node", "stopped by the launcher"],
)
def test_a_rank_that_others_ended_is_not_blamed(tmp_path, log):
    assert explain_text(tmp_path, log)[:2] == ("unknown", [])


@pytest.mark.parametrize(("in_group", "suspects"), [(None, [1]), (0, [])])
def test_sizes_are_compared_only_within_one_group(tmp_path, in_group, suspects):
    fields = "SeqNum=9, OpType=ALLREDUCE, NumelIn={0}, NumelOut={0}, ".format
    log = (timeout(at, fields=fields(it), in_group=in_group) for at, it in enumerate((8, 4, 8)))
    assert explain_text(tmp_path, *log)[1] == suspects


def spied(pid, innermost):
    return (
        f'Process {pid}: python train.py\n\nThread {pid} (idle): "MainThread"\n    {innermost}\n'
        "    main (train.py:40)\n    <module> (train.py:60)\n"
        'Thread 9 (idle): "Thread-1"\n    wait (threading.py:3)\n'
    )


IN_BARRIER = "barrier (torch/distributed/distributed_c10d.py:25)"
LOADING = "_get_data (torch/utils/data/dataloader.py:14)"


def test_py_spys_stacks_name_a_process_or_with_file_names_a_rank(tmp_path):
    stacks = [spied(70 + at, it) for at, it in enumerate((IN_BARRIER, LOADING, IN_BARRIER))]
    cause, suspects, message = explain_text(tmp_path, *stacks)
    assert (cause, suspects) == ("stalled", [])
    assert message.startswith("process 71: stuck in a DataLoader at train.py:40")
    (folder := tmp_path / "each").mkdir()
    for rank, stack in enumerate(stacks):
        (folder / f"rank{rank}.txt").write_text(stack)
    assert explain(folder)["suspects"] == [1]


@pytest.mark.parametrize(
    ("listing", "suspects"),
    [
        ("Stalled ranks:\n2: [grad.0, grad.1]\n", [2]),
        ("Missing ranks:\n1!: [grad.0]\n3: [grad.0]\n", [1, 3]),
        ("Stalled ops:\ngrad.0 [missing ranks: 1, 2]\ngrad.1 [missing ranks: 2]\n", [2]),
        ("Missing ranks:\n0: [grad.0]\n1: [grad.1]\n", []),
        ("Stalled ops: grad.0 [ready ranks: 1, 2]\n", []),
    ],
)
def test_horovods_warnings(tmp_path, listing, suspects):
    warning = f"... and are waiting for remainder of ranks for more than 60 seconds.\n{listing}"
    assert explain_text(tmp_path, warning)[:2] == ("stalled", suspects)
    assert explain_text(tmp_path, warning, steps(9))[:2] == ("unknown", [])


def test_a_message_is_found_after_megabytes_without_a_line_end(tmp_path):
    assert explain_text(tmp_path, "[rank0]: 1: " * 300_000, crash(1))[:2] == ("crashed", [1])


@pytest.mark.parametrize(
    "frame",
    [
        "synchronize (torch/cuda/__init__.py:7)",
        "main (torch/distributed/run.py:8)",
        "main (deepspeed/launcher/launch.py:8)",
        "join (torch/multiprocessing/spawn.py:8)",
    ],
)
def test_the_stack_of_a_launcher_or_of_a_wait_for_the_gpu_is_no_suspect(tmp_path, frame):
    other = f'Process 9: python\nThread 9 (idle): "MainThread"\n    {frame}\n'
    for rank, stack in enumerate((spied(70, IN_BARRIER), spied(71, IN_BARRIER), other)):
        (tmp_path / f"rank{rank}.txt").write_text(stack)
    report = explain(tmp_path)
    assert (report["cause"], report["suspects"]) == ("unknown", [])


@pytest.mark.parametrize(
    ("last", "suspects"),
    [
        ("", [1]),
        (timeout(1).partition("OpType")[0], []),
        ("[rank1]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:1] [Rank 1] Words of a new torch", []),
    ],
    ids=["nothing", "a timeout that is cut off", "an unknown error"],
)
def test_a_rank_whose_backend_logged_an_error_is_not_silent(tmp_path, last, suspects):
    assert explain_text(tmp_path, steps(2), *map(timeout, (0, 2, 3)), last)[1] == suspects


def test_a_process_that_timed_out_waiting_for_its_workers_is_not_blamed(tmp_path):
    waited = traceback("TimeoutError: no reply", "(Engine pid=5) ", caught=True)
    waited = waited.replace("/src/train.py", "/site-packages/server/distributed/queue.py")
    cause, _, message = explain_text(tmp_path, waited, "Engine died unexpectedly\n")
    assert cause == "unknown"
    assert message.startswith("cannot tell why: process 5 timed out")


def test_a_users_error_that_sounds_like_an_echo_is_the_ranks_own(tmp_path):
    own = crash(1, "RuntimeError: Timed out waiting for the dataset")
    own = own.replace("work(batch)", "raise RuntimeError(problem)")
    assert explain_text(tmp_path, crash(0, PEER_LEFT), own)[:2] == ("crashed", [1])
