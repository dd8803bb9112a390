"""Lists each place where the watchdog puts code in a job's way, with work that passes through it.

A case is a generator, which sets up an input of the given size, yields the work, and cleans up.
"""

import contextlib
import functools
import gc
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import watchdog

Work = Iterator[Callable[[], object]]
_Maker = Callable[[int, torch.device], Work]

# Each of these is a job's backend and its number of ranks.
GLOO, GLOO_PAIR, NCCL, NCCL_PAIR = ("gloo", 1), ("gloo", 2), ("nccl", 1), ("nccl", 2)
_FLOATS = "floats", (3, 300_000)
_TENSORS = "tensors", (2, 1000)
_SHARED_GLOO = "shared_gloo"


@dataclass(frozen=True)
class Case:
    name: str
    unit: str
    sizes: tuple[int, int]
    jobs: tuple[tuple[str, int], ...]
    clock: str
    prepare: Callable[[int, torch.device], AbstractContextManager[Callable[[], object]]]


CASES: list[Case] = []


def _case(
    name: str, unit: str, sizes: tuple[int, int], *jobs: tuple[str, int], clock: str = "thread"
) -> Callable[[_Maker], _Maker]:
    def add(make: _Maker) -> _Maker:
        CASES.append(
            Case(name, unit, sizes, jobs or (GLOO,), clock, contextlib.contextmanager(make))
        )
        return make

    return add


def _floats(count: int, device: torch.device) -> torch.Tensor:
    return torch.ones(count).to(device)  # The stand-in's kernels compute nothing.


def _layers(count: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(count)))


_COLLECTIVES: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "all_reduce": lambda given, _: dist.all_reduce(given),
    "broadcast": lambda given, _: dist.broadcast(given, 0),
    "reduce": lambda given, _: dist.reduce(given, 0),
    "all_gather": lambda given, result: dist.all_gather([result], given),
    "reduce_scatter": lambda given, result: dist.reduce_scatter(result, [given]),
    "all_to_all": lambda given, result: dist.all_to_all_single(result, given),
    "gather": lambda given, result: dist.gather(given, [result]),
    "scatter": lambda given, result: dist.scatter(result, [given]),
}


def _collective(family: str, size: int, device: torch.device) -> Work:
    yield functools.partial(_COLLECTIVES[family], _floats(size, device), _floats(size, device))


for _family in _COLLECTIVES:
    _case(f"`{_family}`", *_FLOATS, GLOO, NCCL)(functools.partial(_collective, _family))


@_case("`barrier`", "frames", (1, 200), GLOO, NCCL)
def _barrier(size: int, _: torch.device) -> Work:
    yield functools.partial(_descend, size, dist.barrier)


def _descend(frames: int, work: Callable[[], object]) -> object:
    return _descend(frames - 1, work) if frames > 1 else work()


@_case("A coalesced `all_reduce`", *_TENSORS, GLOO, NCCL)
def _coalesced(size: int, device: torch.device) -> Work:
    tensors = [_floats(1 + place % 7, device) for place in range(size)]

    def reduce() -> None:
        with dist._coalescing_manager(device=device if device.type == "cuda" else None):
            for each in tensors:
                dist.all_reduce(each)

    yield reduce


@_case("`send` and `recv`", *_FLOATS, GLOO_PAIR, NCCL_PAIR)
def _transfer(size: int, device: torch.device) -> Work:
    values, peer = _floats(size, device), 1 - dist.get_rank()
    calls = (dist.send, dist.recv) if peer else (dist.recv, dist.send)
    yield lambda: [call(values, peer) for call in calls]


@_case("`batch_isend_irecv`", *_TENSORS, GLOO_PAIR)
def _batch(size: int, device: torch.device) -> Work:
    peer = 1 - dist.get_rank()
    calls = [(dist.isend, dist.irecv)[(place + peer) % 2] for place in range(size)]
    batch = [dist.P2POp(call, _floats(3, device), peer) for call in calls]
    yield lambda: [work.wait() for work in dist.batch_isend_irecv(batch)]


@_case("`item()`", "floats", _FLOATS[1], GLOO, NCCL)
def _item(size: int, device: torch.device) -> Work:
    yield _floats(size, device)[-1].item


@_case("`copy_()` within a device", *_FLOATS, GLOO, NCCL)
def _copy(size: int, device: torch.device) -> Work:
    yield functools.partial(_floats(size, device).copy_, _floats(size, device))


@_case("`copy_()` to the GPU", *_FLOATS, NCCL)
def _upload(size: int, device: torch.device) -> Work:
    yield functools.partial(_floats(size, device).copy_, torch.ones(size))


@_case("`copy_()` from the GPU", *_FLOATS, NCCL)
def _download(size: int, device: torch.device) -> Work:
    yield functools.partial(torch.ones(size).copy_, _floats(size, device))


@_case("`synchronize()`", "streams", (1, 30), NCCL)
def _synchronize(size: int, _: torch.device) -> Work:
    streams: list[Any] = [torch.cuda.Stream() for _ in range(size)]  # type: ignore[no-untyped-call]
    yield lambda: [each.synchronize() for each in streams]


@_case("A graph's replay", "calls", (1, 50), NCCL)
def _replay(size: int, device: torch.device) -> Work:
    values, graph = _floats(3, device), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin()
        for _ in range(size):
            dist.all_reduce(values)
        graph.capture_end()
    yield graph.replay


def _loader(workers: int, size: int, _: torch.device) -> Work:
    samples: Any = range(10**12)
    batches = iter(DataLoader(samples, size, num_workers=workers))
    yield lambda: next(batches)


_case("A DataLoader's batch", "samples", (1, 500))(functools.partial(_loader, 0))
_case("The same from a worker", "samples", (1, 500))(functools.partial(_loader, 1))


@_case("`backward()`", "layers", (1, 200))
def _backward(size: int, _: torch.device) -> Work:
    yield functools.partial(_layers(size)(torch.ones(3)).sum().backward, retain_graph=True)


@_case("An optimizer's step", "layers", (1, 200))
def _optimizer(size: int, _: torch.device) -> Work:
    model = _layers(size)
    model(torch.ones(3)).sum().backward()
    yield torch.optim.SGD(model.parameters(), lr=0).step


@_case("DDP's forward, backward and step", "layers", (1, 200), GLOO_PAIR)
def _ddp(size: int, _: torch.device) -> Work:
    model = DistributedDataParallel(_layers(size))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def train() -> None:
        model(torch.ones(3)).sum().backward()
        optimizer.step()

    train()  # DDP builds its buckets again in its second step, which must not be timed.
    yield train


@_case("FSDP2's forward and backward", "layers", (1, 12), GLOO_PAIR)
def _fsdp(size: int, _: torch.device) -> Work:
    model, mesh = _layers(size), dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")  # type: ignore[arg-type]
    for each in (*model, model):
        fully_shard(each, mesh=mesh)
    yield lambda: model(torch.ones(3)).sum().backward()


def _fail() -> None:
    raise ValueError("sample 4711 of shard train-00042 has no label")


@_case("A caught exception", "frames", (1, 100))
def _caught(size: int, _: torch.device) -> Work:
    yield functools.partial(_catch, size)


def _catch(frames: int) -> Exception | None:
    try:
        _descend(frames, _fail)
    except ValueError as error:
        return error
    return None


@_case("A `Future`'s exception, set and read", "frames", (1, 100))
def _future(size: int, _: torch.device) -> Work:
    error = _catch(size)

    def hand_over() -> None:
        future: Future[None] = Future()
        future.set_exception(error)
        future.exception()

    yield hand_over


@_case("A collection of garbage", "objects", (1, 500))
def _collect(size: int, _: torch.device) -> Work:
    yield lambda: ([[] for _ in range(size)], gc.collect(0))


@_case("A store's `get`", "bytes", (3, 300_000))
def _get(size: int, _: torch.device) -> Work:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    store.set("batch/17", "x" * size)
    yield lambda: store.get("batch/17")


@_case("A store's `wait`", "keys", (1, 1000))
def _wait(size: int, _: torch.device) -> Work:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    keys = [f"ready/{place}" for place in range(size)]
    for key in keys:
        store.set(key, key)
    yield lambda: store.wait(keys)


@functools.cache
def _register_shared_gloo() -> None:
    """Lets groups share one Gloo device. The polling of a thousand devices would fill a core."""
    gloo: Any = dist.ProcessGroupGloo
    device = gloo.create_device(hostname="127.0.0.1")

    def make(wanted: Any, _: object) -> Any:
        options = gloo._Options()
        options._devices, options._threads = [device], 1
        options.global_ranks_in_group = wanted.global_ranks_in_group
        options.group_name = wanted.group_id
        return gloo(wanted.store, wanted.group_rank, wanted.group_size, options)

    dist.Backend.register_backend(_SHARED_GLOO, make, extended_api=True, devices=["cpu"])


@contextlib.contextmanager
def _groups(count: int) -> Iterator[list[Any]]:
    _register_shared_gloo()
    groups = [dist.new_group(backend=_SHARED_GLOO) for _ in range(count)]
    yield groups
    while groups:
        dist.destroy_process_group(groups.pop())


@_case("Making and destroying groups", "groups", (10, 1000), clock="process")
def _make_groups(size: int, _: torch.device) -> Work:
    def make() -> None:
        with _groups(size):
            pass

    yield make


@_case("An `all_reduce` on each group", "groups", (10, 1000))
def _use_groups(size: int, device: torch.device) -> Work:
    values = _floats(3, device)
    with _groups(size) as groups:
        yield lambda: [dist.all_reduce(values, group=each) for each in groups]


@_case("`open()` for writing", "bytes of path", (40, 250))
def _open(size: int, _: torch.device) -> Work:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = os.path.join(folder, "x").ljust(size, "x")
        yield lambda: open(path, "wb").close()


@_case("`os.putenv`", "bytes", (8, 4000))
def _putenv(size: int, _: torch.device) -> Work:
    value = ("/opt/lib:" * size)[:size]
    yield lambda: os.putenv("BENCH_SEARCH_PATH", value)


@_case("`torch.save`", *_TENSORS)
def _save(size: int, device: torch.device) -> Work:
    tensors = [_floats(3, device) for _ in range(size)]
    yield lambda: torch.save(tensors, io.BytesIO())


@_case("`section`", "nested", (1, 100))
def _section(size: int, _: torch.device) -> Work:
    def enter(depth: int) -> None:
        with watchdog.section("evaluation"):
            if depth > 1:
                enter(depth - 1)

    yield functools.partial(enter, size)


def _among_groups(work: Callable[[], object], size: int, _: torch.device) -> Work:
    with _groups(size - 1) as groups:
        for group in groups:
            dist.barrier(group)
        yield lambda: (dist.barrier(), work())
        dist.barrier()  # A rank that left early would change what its peer is timing.


for _function in watchdog.fence, watchdog.status:
    _case(f"`barrier` and `{_function.__name__}()`", "groups", (1, 100), GLOO_PAIR, clock="wall")(
        functools.partial(_among_groups, _function)
    )


@_case("An empty `step`", "layers", (1, 200), GLOO_PAIR, clock="wall")
def _step(size: int, _: torch.device) -> Work:
    model = _layers(size)
    optimizer = torch.optim.SGD(model.parameters())

    def step() -> None:
        with watchdog.step(model, optimizer):
            pass

    yield step
