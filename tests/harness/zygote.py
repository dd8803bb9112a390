"""Imports torch once, and forks each rank from that. A rank ends as any Python program does."""

import builtins
import contextlib
import gc
import json
import marshal
import os
import pickle
import re
import runpy
import signal
import sys
import time
import types
from pathlib import Path

import torch
import torch.distributed as dist
from _pytest.assertion import rewrite


def serve():
    """Answers the launcher. Returns only in a child, with that rank's request."""
    for line in sys.stdin:
        request = json.loads(line)
        if request["do"] == "fork":
            if (answer := os.fork()) == 0:
                return request
        else:
            pid, status = os.waitpid(request["pid"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        print(json.dumps(answer), flush=True)
    sys.exit()


def detach(request):
    os.setsid()
    signal.alarm(request["limit"])  # In case the launcher itself is killed.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell job ignores it.
    os.chdir(request["env"]["JOB_FOLDER"])
    os.environ.update(request["env"])
    log = os.open(f"{os.environ['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.dup2(os.pipe()[0], 0)  # A prompt waits for ever.
    sys.stdout.reconfigure(line_buffering=True)


def load_job():
    """The test's function, with its own file and line numbers."""
    code, defaults, cells, options = pickle.loads(Path("job.pickle").read_bytes())
    code = marshal.loads(code)
    sys.path.insert(0, os.path.dirname(code.co_filename))
    names = runpy.run_path(code.co_filename) | {"@py_builtins": builtins, "@pytest_ar": rewrite}
    closure = tuple(types.CellType(value) for value in cells)
    return types.FunctionType(code, names, None, defaults, closure), options


def let_gloo_settle():
    """Before Python 3.12, also without the watchdog, a child hangs if it is forked just as Gloo's
    worker takes the GIL to free the tensors of the last call."""

    def is_busy(thread):
        with contextlib.suppress(OSError):
            return re.search(r"\(pt_gloo\w*\) [RD]", (thread / "stat").read_text())

    deadline = time.monotonic() + 5
    while any(map(is_busy, Path("/proc/self/task").iterdir())) and time.monotonic() < deadline:
        time.sleep(0.005)


def run_rank():
    import watchdog
    from harness.order import meet

    job, options = load_job()
    rank = int(os.environ["RANK"])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.register_at_fork(before=let_gloo_settle)
    if os.environ["JOB_DEVICE"] == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if options["enable"] is not None:
        watchdog.enable(**options["enable"])
    outcome = {}
    try:
        if options["init"] is not None:
            meet("start")  # A short timeout holds for init_process_group too.
            dist.init_process_group(**options["init"])
        outcome["value"] = job(rank)
        time.sleep(0.05)  # Stock Gloo aborts if its worker frees a tensor while Python shuts down.
    except BaseException as error:
        outcome.update(error=type(error).__name__, message=str(error))
        if isinstance(error, watchdog.HangError):
            outcome["report"] = error.report.to_dict()
        raise
    finally:
        Path(os.environ["JOB_FOLDER"], f"{rank}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    import torch._dynamo  # DDP and optimizers import it, which takes seconds.
    import torch._inductor.codecache  # So does Flight Recorder, for the stacks in its dump.

    while sys.argv[1:]:
        __import__(sys.argv.pop())
    gc.freeze()  # Or each rank would copy and sweep torch's objects as it ends, for a second.
    detach(serve())
    run_rank()
