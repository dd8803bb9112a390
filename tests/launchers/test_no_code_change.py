"""`python -m watchdog.run` and COLLECTIVE_WATCHDOG=1."""

import json
import zipfile

import pytest

OFF = {"COLLECTIVE_WATCHDOG": "0"}  # Spares the import of torch.

SELF_PORTRAIT = """
    import atexit, json, pickle, sys

    class Config:
        pass

    @atexit.register
    def describe():
        copy = pickle.loads(pickle.dumps(Config()))
        spec = __spec__ and __spec__.name
        print(json.dumps([sys.argv, sys.path[0], FILE, __package__, spec, type(copy) is Config]))

    FILE = __file__
    sys.exit(3)
"""

MISMATCH = """
    import torch, torch.distributed as dist

    def train(**where):
        dist.init_process_group("gloo", **where)
        dist.barrier() if dist.get_rank() == 0 else dist.all_reduce(torch.ones(4))
"""


@pytest.mark.parametrize(
    "program", [["tools/train.py"], ["-m", "tools.train"], ["-m", "tools"], ["tools"], ["app.zip"]]
)
def test_a_program_sees_what_it_would_see_under_python(shell, program):
    shell.write("tools/train.py", SELF_PORTRAIT)
    shell.write("tools/__main__.py", SELF_PORTRAIT)
    with zipfile.ZipFile(shell.folder / "app.zip", "w") as archive:
        archive.write(shell.folder / "tools/__main__.py", "__main__.py")
    arguments = ["--", "-m", "--help", "--local", "--local-rank", "", "a b", program[-1]]
    code, portrait = shell.python(*program, *arguments)
    assert code == 3
    assert json.loads(portrait)[0][1:] == arguments
    assert shell.python("-m", "watchdog.run", *program, *arguments, **OFF) == (code, portrait)


def test_the_older_launchers_local_rank_reaches_the_script(shell):
    shell.write("train.py", "import sys; print(*sys.argv)")
    _, log = shell.python("-m", "watchdog.run", "--local-rank=0", "train.py", "x", **OFF)
    assert log == "train.py --local-rank=0 x\n"


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["absent.py"], {}, "there is no script at absent.py"),
        (["-m", "absent"], OFF, "No module named absent"),
        ([], {}, "required: SCRIPT"),
        (["--timeout=3", "train.py"], {}, "unrecognized arguments: --timeout=3"),
        (["train.py"], {"COLLECTIVE_WATCHDOG_TIMEOUT": "soon"}, "COLLECTIVE_WATCHDOG_TIMEOUT"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(shell, arguments, variables, words):
    shell.write("train.py", "print('started')")
    code, log = shell.python("-m", "watchdog.run", *arguments, **variables)
    assert code != 0
    assert words in log
    assert "Traceback" not in log and "started" not in log


def test_under_torchrun_it_watches_an_unchanged_script(shell):
    shell.write("train.py", MISMATCH, "train()")
    _, log = shell.torchrun(2, "-m", "watchdog.run", "train.py")
    assert all(f"[rank{rank}]: watchdog.MismatchError" in log for rank in range(2))
    verdict = json.loads(next((shell.folder / "reports").iterdir()).read_text())["message"]
    assert "train.py:6 in train" in verdict
    assert "run.py" not in verdict and "runpy" not in verdict


def test_it_watches_the_ranks_that_the_script_spawns(shell):
    script = """
        def rank_main(rank, store):
            train(init_method=f"file://{store}", rank=rank, world_size=2)

        if __name__ == "__main__":
            import sys
            torch.multiprocessing.spawn(rank_main, (sys.argv[1],), nprocs=2)
    """
    shell.install()
    shell.write("train.py", MISMATCH, script)
    code, log = shell.python("-m", "watchdog.run", "train.py", shell.folder / "store")
    assert code == 1
    assert "watchdog.MismatchError" in log.partition("ProcessRaisedException")[2]


def test_the_variable_watches_an_unchanged_command_line(shell):
    shell.install()
    shell.write("train.py", MISMATCH, "train()")
    _, log = shell.torchrun(2, "train.py", COLLECTIVE_WATCHDOG="1")
    assert all(f"[rank{rank}]: watchdog.MismatchError" in log for rank in range(2))
    assert "not started" not in log


def test_the_variable_works_when_one_of_our_errors_is_what_imports_torch(shell):
    shell.install()
    code = "from watchdog import HangError, is_enabled; print(is_enabled())"
    exit_code, log = shell.python("-c", code, COLLECTIVE_WATCHDOG="1")
    assert (exit_code, log.splitlines()[-1]) == (0, "True")


def test_the_variable_adds_nothing_to_a_process_without_torch(shell):
    shell.install()
    code = "import os, sys; print(sorted(sys.modules), len(os.listdir('/proc/self/task')))"
    assert shell.python("-c", code, COLLECTIVE_WATCHDOG="1") == shell.python("-c", code)
