"""Three forked ranks under the watchdog. Rank 2 is late for a barrier until stdin closes."""

import multiprocessing
import os
import sys

import torch
import torch.distributed as dist

import watchdog


def be_late():
    os.read(stdin, 1)


def work(rank):
    watchdog.enable(warn_after=0.5, report_dir=sys.argv[1])
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=3)
    for _ in range(5):
        dist.all_reduce(torch.ones(1))
    if rank == 2:
        print(os.getpid(), file=out, flush=True)
        be_late()
    dist.barrier()
    try:
        dist.all_reduce(torch.ones(1)) if rank == 0 else dist.barrier()
    except watchdog.MismatchError as error:
        if rank == 0:
            print(error.report.to_dict()["path"], file=out, flush=True)


if __name__ == "__main__":
    stdin, out = os.dup(0), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The Gloo of torch 2.9 greets there.
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=[r]) for r in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
