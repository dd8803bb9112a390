"""Does one rank's part of a training program, which may end its processes in any way."""

import atexit
import ctypes
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

import watchdog
from differential.checkpoints import write, write_slowly
from differential.generate import BACKGROUND, FAULTY_STEP, LAST_STEP, TRAINING_TIMEOUT
from differential.handlers import describe
from harness import folder, set_torchs_timeout
from harness.order import meet, post, wait_for

# The others may never leave the loop, as when their handler goes on.
# A stall must outlast the 8 s or so for which ProcessGroupNCCL lingers after its timeout.
LONGEST_STALL = 5 * TRAINING_TIMEOUT


def train(rank, program, is_watched):
    _skip_torchs_destructors()
    if is_watched:
        watchdog.enable()
    _Trainer(rank, program).run()


def _skip_torchs_destructors():
    """They are half the cost of a process. Python's shutdown and the watchdog's come before."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


class _Trainer:
    def __init__(self, rank, program):
        self.rank, self.program, self.size = rank, program, program["ranks"]
        self.others = [other for other in range(self.size) if other != rank]
        self.device = os.environ["JOB_DEVICE"]
        self.saves = [save for save in program["saves"] if save["rank"] == rank]
        self.fault = program["fault"] if program["faulty_rank"] == rank else None
        self.weights = torch.zeros(self.size).to(self.device)
        # Each rank gives one element of the sum, so a collective that was cut short shows.
        own = torch.eye(self.size)[rank]
        self.gradients = [(own * step).to(self.device) for step in range(LAST_STEP + 1)]
        self.was_queued, self.quick_saves = threading.Event(), []

    def run(self):
        self.start()
        atexit.register(self.save_at, "exit hook")
        try:
            self.loop()
            self.save_at("end")
        finally:
            self.was_queued.set()
            post(f"left{self.rank}")
            # On NCCL, with or without us, a rank that leaves first waits there for ever.
            leaves_first = self.device == "cuda" and self.fault in ("crash", "exit")
            if self.program["destroys"] and not leaves_first:
                dist.destroy_process_group()
            self.save_at("finally")
            # Stock Gloo aborts if its worker frees a tensor as Python shuts down.
            time.sleep(0.05)

    def start(self):
        """Leaves checkpoints of the first step, and weights of the last before the faulty one."""
        (folder() / f"{self.rank}.pid").write_text(str(os.getpid()))
        port = int(os.environ["MASTER_PORT"])
        if self.rank:
            wait_for("listening")  # A client that is refused waits long before it tries again.
        self.store = dist.TCPStore("127.0.0.1", port, None, self.rank == 0, wait_for_workers=False)
        post("listening")
        meet("start")  # NCCL spins while it waits for a late rank.
        backend = "nccl" if self.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=self.store, rank=self.rank, world_size=self.size)
        for step in range(1, FAULTY_STEP):
            self.reduce(step)
            for save in self.saves:
                if step == 1 and save["exists"]:
                    write(save["file"], save["writer"], self.weights)
        set_torchs_timeout(TRAINING_TIMEOUT)
        meet("ready")
        self.began = time.monotonic()
        self.note()

    def loop(self):
        handler = self.program["handler"]
        for step in range(FAULTY_STEP, LAST_STEP + 1):
            try:
                self.step(step)
            except RuntimeError as error:
                described = describe(error)
                self.note(**described)
                if not set(handler["tests"]) & set(described["handlers"]):
                    raise
                self.save_at("except", step)
                if handler["then"] == "raise":
                    raise
                if handler["then"] == "stop":
                    return

    def step(self, step):
        for wait in self.quick_saves:
            self.was_queued.set()
            wait()
        self.save_at("step", step)
        if step == FAULTY_STEP:
            for save in self.saves:
                if save["when"] in BACKGROUND:
                    self.save_in_background(save)
            self.misbehave()
            self.end_if_left_behind()
            self.call(self.program["call"])
        self.reduce(step)
        self.was_queued.set()
        if self.program["waits_by"] == "item":
            self.weights[0].item()
        elif self.program["waits_by"] == "cpu":
            self.weights.cpu()
        elif self.program["waits_by"] == "synchronize" and self.device == "cuda":
            torch.cuda.synchronize()

    def reduce(self, step):
        if work := dist.all_reduce(self.gradients[step], async_op=self.program["is_async"]):
            work.wait()
        self.weights.copy_(self.gradients[step])  # The stand-in runs copies, but no kernels.

    def call(self, name):
        """The faulty step may need all ranks before its all_reduce, and in other ways."""
        timeout = timedelta(seconds=TRAINING_TIMEOUT)
        if name == "barrier":
            dist.barrier()
        elif name == "new_group":
            dist.new_group(timeout=timeout)
        elif name == "store":
            self.store.set(f"arrived{self.rank}", "")
            self.store.wait([f"arrived{rank}" for rank in range(self.size)], timeout)

    def misbehave(self):
        if self.fault == "slow":
            time.sleep(TRAINING_TIMEOUT / 3)
        elif self.fault == "stall":
            deadline = time.monotonic() + LONGEST_STALL
            while time.monotonic() < deadline and not all(map(_has_left, self.others)):
                time.sleep(0.1)
            if self.device == "cuda" and time.monotonic() >= deadline:
                self.end_the_job()
            time.sleep(1)
        elif self.fault == "crash":
            raise ValueError("a bad sample")
        elif self.fault == "exit":
            sys.exit()
        elif self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.fault == "mismatch":
            dist.broadcast(self.gradients[0], (self.rank + 1) % self.size)

    def end_the_job(self):
        """After its timeout, ProcessGroupNCCL waits for the GIL, which a stuck torch.save keeps.
        Ending the stall would let such a job train on, so it is killed, as by a scheduler."""
        for rank in (*filter(_is_alive, self.others), self.rank):
            os.kill(int((folder() / f"{rank}.pid").read_text()), signal.SIGKILL)

    def end_if_left_behind(self):
        """The stand-in would finish a collective with what a dead rank gave it, unlike NCCL."""
        is_overdue = time.monotonic() - self.began > TRAINING_TIMEOUT
        if self.device == "cuda" and is_overdue and not all(map(_is_alive, self.others)):
            os.kill(os.getpid(), signal.SIGKILL)  # As a launcher does.

    def save_at(self, when, step=FAULTY_STEP):
        for save in self.saves:
            if save["when"] == when and (step == FAULTY_STEP or not save["seconds"]):
                self.save(save, self.weights)

    def save(self, save, weights, on_progress=lambda: None):
        weights = weights.cpu() if save["via_host"] else weights
        if save["seconds"]:
            write_slowly(save["file"], save["writer"], weights, save["seconds"], on_progress)
        else:
            write(save["file"], save["writer"], weights)

    def save_in_background(self, save):
        """A slow save is under way when the step fails. A quick one copies behind that step."""
        if save["seconds"]:
            is_writing, staged = threading.Event(), self.weights.to("cpu", copy=True)
            self.hand_over(save["when"], lambda: self.save(save, staged, is_writing.set))
            is_writing.wait()
            return

        def task():
            self.was_queued.wait()
            self.save(save, self.weights)

        self.quick_saves.append(self.hand_over(save["when"], task))

    def hand_over(self, helper, task):
        """Returns the function that waits for the task."""
        if helper == "pool":
            return ThreadPoolExecutor(1).submit(task).exception
        thread = threading.Thread(target=task, daemon=helper == "daemon")
        thread.start()
        return thread.join

    def note(self, **facts):
        """Appends, which a rank may do under the quarantine."""
        with open(f"notes{self.rank}", "a") as file:
            file.write(json.dumps(facts | {"at": time.monotonic()}) + "\n")


def _is_alive(rank):
    return os.path.exists(f"/proc/{(folder() / f'{rank}.pid').read_text()}")


def _has_left(rank):
    return (folder() / f"left{rank}.event").exists() or not _is_alive(rank)
