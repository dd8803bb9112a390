"""What a rank's main thread waits for inside its own process."""

import concurrent.futures
import multiprocessing
import multiprocessing.pool
import os
import queue
import subprocess
import threading

import torch
import torch.distributed as dist

import watchdog
from harness import assert_healthy, assert_verdict, at_line, check_sum, warm_up
from harness.order import post, wait_for, wait_for_log, wait_until

FORK = multiprocessing.get_context("fork")


def task(*_):
    wait_for("seen")


def start(target, *arguments, kind=threading.Thread):
    started = kind(target=target, args=arguments, name="helper")
    started.start()
    return started


def on_a_future():
    with concurrent.futures.ThreadPoolExecutor(2, "scorer") as pool:
        pool.submit(task).result()


def on_a_future_of_a_process():
    with concurrent.futures.ProcessPoolExecutor(1, FORK, initializer=task) as pool:
        next(concurrent.futures.as_completed([pool.submit(int)]))


def on_a_pool_of_threads():
    with multiprocessing.pool.ThreadPool(3) as pool:
        pool.map(task, [0])


def on_a_thread_that_joins_a_child():
    start(start(task, kind=FORK.Process).join).join()


def on_a_queue():
    def produce(batches):
        batches.put(task())

    batches = queue.Queue()
    start(produce, batches)
    batches.get()


def on_a_queue_of_a_child():
    def produce(batches):
        batches.put(task())

    batches = FORK.Queue()
    start(produce, batches, kind=FORK.Process)
    batches.get()


def on_a_lock():
    def hold():
        with lock:
            task()

    lock = threading.Lock()
    start(hold)
    wait_until(lock.locked)
    with lock:
        pass


POLLING_SHELL = "until test -e seen.event; do sleep 0.3; done"
# Each wait has the start of the name, the shared object and the depth of what it ends at.
WAITS = {
    on_a_future: ('pool thread "scorer_0"', None, 0),
    on_a_future_of_a_process: ("pool worker ", None, 0),
    on_a_pool_of_threads: ("pool thread ", None, 0),
    on_a_thread_that_joins_a_child: ("child process ", None, 1),
    on_a_queue: ('thread "helper"', "queue", 0),
    on_a_queue_of_a_child: ("child process ", "queue", 0),
    on_a_lock: ('thread "helper"', "lock", 0),
}


def what_is_awaited(wait, is_whole):
    """Makes the wait, and returns what the status shows of it once that passes `is_whole`."""

    def awaited():
        found = watchdog.status()["parties"][0]["awaited"]
        return found if found and is_whole(found) else None

    def look():
        try:
            seen.extend(wait_until(awaited))
        finally:
            post("seen")

    seen = []
    looker = threading.Thread(target=look)
    looker.start()
    wait()
    looker.join()
    os.remove("seen.event")
    return seen


def test_each_kind_of_wait_is_followed_to_the_one_that_holds_it_up(run_gloo):
    def job(rank):
        def ends_in_the_task(found):
            is_one_chain = [each["depth"] for each in found] == list(range(len(found)))
            return is_one_chain and any(it["function"] == "task" for it in found[-1]["stack"])

        return [what_is_awaited(wait, ends_in_the_task)[-1] for wait in WAITS]

    (rank,) = ranks = run_gloo(job, 1, init=None)
    assert_healthy(ranks)
    for end, (name, shares, depth) in zip(rank.value, WAITS.values(), strict=True):
        assert (end["name"][: len(name)], end["shares"], end["depth"]) == (name, shares, depth)


def test_a_program_is_followed_through_its_shell(run_gloo):
    def job(rank):
        def sleeps(found):
            return found[-1]["name"].endswith("(sleep)")

        waits = (
            lambda: os.system(POLLING_SHELL),
            lambda: subprocess.run(POLLING_SHELL, shell=True, check=True, capture_output=True),
        )
        return [[each["name"].split()[-1] for each in what_is_awaited(it, sleeps)] for it in waits]

    assert run_gloo(job, 1, init=None)[0].value == [["(sh)", "(sleep)"]] * 2


def test_a_warning_shows_the_line_of_the_pool_thread(run_gloo):
    def job(rank):
        def verify():
            os.read(reader, 1)

        def release():
            wait_for_log("waits for pool thread")
            wait_for_log(" in verify")  # The first warning may come before the thread gets there.
            os.close(writer)

        reader, writer = os.pipe()
        warm_up()
        watchdog.enable(warn_after=0.5)
        if rank == 1:
            start(release)
            concurrent.futures.ThreadPoolExecutor().submit(verify).result()
        check_sum()

    ranks = run_gloo(job, 2)
    assert_healthy(ranks)
    log = ranks[0].log + ranks[1].log
    assert f"waiting for a thread at {at_line(job, 'os.read')}, and rank 0 has waited" in log
    assert f"{at_line(job, 'os.read')} in verify" in log


def test_a_loaders_workers_have_their_numbers_and_counts(run_gloo):
    def job(rank):
        class Shards(torch.utils.data.IterableDataset):
            def __iter__(self):
                number = torch.utils.data.get_worker_info().id
                yield from range([1, 3, 4][number])
                if number == 1:
                    post("stuck")
                    wait_for("seen")

        def release():
            wait_for("stuck")
            wait_for_log("1 by worker 0, 3 by worker 1, 4 by worker 2")
            post("seen")

        batches = iter(torch.utils.data.DataLoader(Shards(), num_workers=3))
        next(batches)
        watchdog.enable(warn_after=0.5)
        start(release)
        return len(list(batches))

    (rank,) = run_gloo(job, 1, init=None)
    assert rank.value == 7
    assert "worker 1 (pid " in rank.log


def test_a_loader_that_ends_early_is_told_with_its_batches(run_gloo):
    def job(rank):
        for _ in torch.utils.data.DataLoader(range(3 if rank else 5)):
            check_sum()
        dist.barrier()

    fact = (
        f"The DataLoader at {at_line(job, 'DataLoader')}: on rank 1 it ended after 3 batches; "
        "on rank 0 it has given 4 batches without ending."
    )
    assert_verdict(run_gloo(job, 2), "MismatchError", says=[fact])
