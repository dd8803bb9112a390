"""Lists every name of torch's that is private, or that only some versions have.

Each belongs to a feature. If this torch lacks a name, that feature is off and one line says so.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import json
import operator
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_Planner = TypeVar("_Planner")


@dataclass
class Feature:
    cost: str  # This says what the user loses without the feature.
    applies: bool = True  # This is false where the feature has nothing to do on this torch.
    is_basics: bool = False  # Only the basic adapter needs such a feature.
    missing: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        FEATURES.append(self)

    def __bool__(self) -> bool:
        return self.applies and not self.missing

    def name(self, path: str, *parameters: str) -> Name:
        """Looks up `torch.<path>`, and notes if it, or one of these parameters of it, is
        missing."""
        owner_path, _, attribute = path.rpartition(".")
        try:
            owner = functools.reduce(getattr, owner_path.split("."), torch)
            value = getattr(owner, attribute)
        except AttributeError:
            owner, lacks = None, [path]
        else:
            known = inspect.signature(value).parameters if parameters else ()
            lacks = [f"{path}({each}=)" for each in parameters if each not in known]
        self.missing += [f"torch.{each}" for each in lacks if self.applies]
        return Name(owner, attribute)


class Name(NamedTuple):
    owner: object
    attribute: str

    def get(self) -> Any:
        return getattr(self.owner, self.attribute)

    def of(self, instance: object) -> Any:
        return getattr(instance, self.attribute)


FEATURES: list[Feature] = []

_C10D = "distributed.distributed_c10d"
_GROUP = "distributed.ProcessGroup"


def _has(path: str) -> bool:
    """Returns whether `torch.<path>` exists. A pre-release may lack names that its release has."""
    try:
        return operator.attrgetter(path)(torch) is not None
    except AttributeError:
        return False


# ROCm's NCCL is read through Flight Recorder, and needs none of the hooks for CUDA's.
_HAS_NCCL = dist.is_nccl_available() and torch.version.cuda is not None
# In a torch without the older NCCL backend, ProcessGroupNCCL is an alias of the newer, nccl2.
_HAS_LEGACY_BACKEND = getattr(dist, "ProcessGroupNCCL", object).__name__ == "ProcessGroupNCCL"
_HAS_LEGACY_NCCL = _HAS_NCCL and _HAS_LEGACY_BACKEND
_HAS_RECORDER_HOOKS = _has(f"{_C10D}._maybe_attach_flight_recorder")

GROUPS = Feature("ranks cannot find each other, so the watchdog only warns")
RENDEZVOUS = GROUPS.name(f"{_C10D}.rendezvous")
MAKE_GROUP = GROUPS.name(
    f"{_C10D}._new_process_group_helper",
    *("group_size", "group_rank", "global_ranks_in_group", "group_name"),
    *("backend", "store", "timeout", "device_id"),
)
REGISTER_GROUP = GROUPS.name(f"{_C10D}._register_process_group")
UPDATE_DEFAULT_GROUP = GROUPS.name(f"{_C10D}._update_default_pg")
DEFAULT_STORE = GROUPS.name(f"{_C10D}._get_default_store")
DEFAULT_GROUP = GROUPS.name(f"{_C10D}._world.default_pg")
ALL_GROUPS = GROUPS.name(f"{_C10D}._world.pg_map")

HAND_MADE_GROUPS = Feature("the members of a group that is put together by hand are unknown")
REGISTER_BACKEND = HAND_MADE_GROUPS.name(f"{_GROUP}._register_backend")
HAND_MADE_GROUPS.name(f"{_GROUP}.get_group_store")

SHUTDOWN = Feature("destroy_process_group is not watched")
SHUT_DOWN_GROUP = SHUTDOWN.name(f"{_GROUP}.shutdown")
SHUTDOWN.name(f"{_C10D}._world.default_pg")
if "pg" not in inspect.unwrap(c10d.destroy_process_group).__code__.co_varnames:
    SHUTDOWN.missing.append("the variable `pg` of torch.distributed.destroy_process_group")

SPLITS = Feature("a rank that is missing from a communicator's split is not named", _HAS_NCCL)
SPLIT_GROUP = SPLITS.name(f"{_GROUP}.split_group")
SPLIT_SOURCE = SPLITS.name(f"{_C10D}._get_split_source")
GROUP_COUNT = SPLITS.name(f"{_C10D}._world.group_count")
_BACKEND_FOR = SPLITS.name(f"{_GROUP}._get_backend")
_DEVICE_TYPES = SPLITS.name(f"{_GROUP}._device_types")

_LEGACY_SPLITS = Feature("after a late enable(), splits are not counted", _HAS_LEGACY_NCCL)
_SPLIT_COUNT = _LEGACY_SPLITS.name("distributed.ProcessGroupNCCL.comm_split_count")

CHOSEN_GPU = Feature(
    "ranks that nccl2 puts on one GPU are not named", _HAS_NCCL and _has(f"{_C10D}._nccl2_device")
)
CHOOSE_GPU = CHOSEN_GPU.name(f"{_C10D}._nccl2_device")

RECORDER_HOOKS = Feature(
    "Flight Recorder is not read for nccl2 and for backends that we do not know",
    _HAS_RECORDER_HOOKS,
)
_HOOKS_BY_GROUP = RECORDER_HOOKS.name(f"{_C10D}._world.pg_flight_recorder_hooks")

BACKWARD = Feature("backward passes are not counted, and a call in one on a GPU has no line")
RUN_BACKWARD = BACKWARD.name("autograd._engine_run_backward")

COALESCING = Feature("the end of a coalescing block is not watched", _HAS_NCCL)
START_COALESCING = COALESCING.name(f"{_GROUP}._start_coalescing")
END_COALESCING = COALESCING.name(f"{_GROUP}._end_coalescing")

GRAPHS = Feature("replays of CUDA graphs are not watched", _HAS_NCCL)
BEGIN_CAPTURE = GRAPHS.name("cuda.CUDAGraph.capture_begin")
REPLAY = GRAPHS.name("cuda.CUDAGraph.replay")
END_CAPTURE = [GRAPHS.name("cuda.CUDAGraph.capture_end")]
if _has("cuda.CUDAGraph.capture_end_pre"):
    END_CAPTURE.append(GRAPHS.name("cuda.CUDAGraph.capture_end_pre"))

RAW_HANDLES = Feature("a call through a raw handle may be taken for a mismatch", _HAS_NCCL)
COMMUNICATOR_HANDLES = [RAW_HANDLES.name("distributed.ProcessGroupNCCL._comm_ptr")]
if _has("distributed.ProcessGroupNCCL.comm_ptr"):
    COMMUNICATOR_HANDLES.append(RAW_HANDLES.name("distributed.ProcessGroupNCCL.comm_ptr"))
GRAPH_HANDLES = [
    RAW_HANDLES.name(f"cuda.CUDAGraph.{each}") for each in ("raw_cuda_graph", "raw_cuda_graph_exec")
]

SHRINKS = Feature(
    "shrink_group is not watched, and crashes after a HangError",
    _HAS_NCCL and _has("distributed.shrink_group"),
)
SHRINK_BACKEND = SHRINKS.name("_C._distributed_c10d.Backend.shrink")
FINISH_SHRINK = SHRINKS.name(f"{_C10D}._finalize_shrunk_group")
_OPTIONS_TIMEOUT = SHRINKS.name("_C._distributed_c10d.Backend.Options._timeout")

ESTIMATES = Feature("calls whose time is only estimated count as made", _HAS_NCCL)
_ESTIMATOR = "_C._distributed_c10d.Backend"
if not _has(f"{_ESTIMATOR}._start_time_estimate"):
    _ESTIMATOR = "distributed.ProcessGroupNCCL"
START_ESTIMATE = ESTIMATES.name(f"{_ESTIMATOR}._start_time_estimate")
END_ESTIMATE = ESTIMATES.name(f"{_ESTIMATOR}._end_time_estimate")

SAVES = Feature("a torch.save is seen to make progress only if its file grows")
BEGIN_SAVE = SAVES.name("serialization._check_save_filelike")
WRITE_RECORD = SAVES.name("_C.PyTorchFileWriter.write_record")
# watchdog/_inspect/savers.py explains these two lists. Most of their modules are loaded late.
SAVING_CODE = (
    "torch.serialization:save",
    "torch.distributed.checkpoint.filesystem:_write_files_from_queue",
    "torch.distributed.checkpoint.state_dict_saver:_save_state_dict",
)
WRITING_CODE = (
    "torch.serialization:_check_save_filelike",
    "torch:_C.PyTorchFileWriter.__init__",
    "torch:_C.ScriptFunction.save",
    "torch:_C.ScriptModule.save",
    "torch.distributed.checkpoint.state_dict_saver:_stateful_to_state_dict",
)
PUBLISH_CHECKPOINT = "torch.distributed.checkpoint.filesystem:_FileSystemWriter.finish"

DCP_SAVER = "torch.distributed.checkpoint.state_dict_saver"

SHARING = Feature("a tensor can be handed to another process during a quarantine")
SHARE_STORAGE = [
    SHARING.name(f"storage.UntypedStorage._share_{how}_")
    for how in ("fd_cpu", "filename_cpu", "cuda")
]

LOADERS = Feature("DataLoaders are not watched")
NEXT_BATCH = LOADERS.name("utils.data.dataloader._BaseDataLoaderIter.__next__")
YIELDED = "_num_yielded"  # An iterator counts the batches of its present pass here.

LOADER_WORKERS = Feature("a DataLoader's workers have no number and no count of batches")
PROCESS_BATCH = LOADER_WORKERS.name(
    "utils.data.dataloader._MultiProcessingDataLoaderIter._process_data", "worker_idx"
)

DDP = Feature("the parameters that DDP's calls are for are not named")
SET_UP_DDP = DDP.name("nn.parallel.DistributedDataParallel._ddp_init_helper")
_FIRST_BUCKET_BYTES = DDP.name("distributed._DEFAULT_FIRST_BUCKET_BYTES")

STEPS = Feature("watchdog.step() refuses to run")
_DDP = "nn.parallel.DistributedDataParallel"
BEFORE_DDP_FORWARD = STEPS.name(f"{_DDP}._pre_forward")
STEPS.name(f"{_DDP}._update_process_group")
STEPS.name("distributed.Reducer._rebuild_buckets")
STEPS.name("distributed.Reducer._push_all_rebuilt_params")
STEPS.name(f"{_GROUP}._set_group_name")
STEPS.name(f"{_GROUP}._set_group_desc")
STEPS.name(f"{_C10D}._world.pg_coalesce_state")
STEPS.name("_C._autograd._get_sequence_nr")
STEPS.name("_C._current_graph_task_id")
# A GradScaler calls this before it changes any of the attributes that follow.
USE_SCALER = STEPS.name("amp.GradScaler._check_scale_growth_tracker")
SCALER_STATE = ("_scale", "_growth_tracker", "_per_optimizer_states")
HOST_ALLOCATOR = "DefaultCPUAllocator: can't allocate memory"

_FSDP_COST = "the modules that FSDP's calls are for are not named"
_FSDP = "distributed.fsdp._fully_shard"
FSDP_MODULE_NAME = "_module_fqn"
FSDP_START = Feature(_FSDP_COST)
with contextlib.suppress(ImportError):
    importlib.import_module("torch.distributed._composable_state")
# fully_shard() calls this function for each module.
ADD_MODULE_STATE = FSDP_START.name("distributed._composable_state._insert_module_state")

# We search stacks for these functions, as does csrc/core/model/torch_frames.h.
_FRAMES = Feature("a stack inside backward() or a DataLoader worker is not recognised")
_FRAMES.name("autograd.graph._engine_run_backward")
_FRAMES.name("utils.data._utils.worker._worker_loop")
RUN_BACKWARD_CODE = "torch.autograd.graph:_engine_run_backward"

# Threads that start in these functions run none of the user's code. Not every torch has each.
HOUSEKEEPING_CODE = (
    "torch._inductor.compile_worker.subproc_pool:SubprocPool._health_monitor",
    "torch._inductor.compile_worker.subproc_pool:SubprocPool._read_thread",
    "torch._inductor.compile_worker.timer:Timer.check",
    "torch.utils.data._utils.pin_memory:_pin_memory_loop",
)

_RPC = Feature(
    "a cycle that a remote call would break counts as a deadlock", dist.rpc.is_available()
)
_HAS_RPC_AGENT = _RPC.name("distributed.rpc._is_current_rpc_agent_set")


# The features from here on are the basic adapter's.
RECORDING = Feature("the basic adapter sees no call", is_basics=True)
RECORDING.name(f"{_GROUP}._get_backend")
RECORDING.name(f"{_GROUP}._device_types")
_DUMP = RECORDING.name("_C._distributed_c10d._dump_fr_trace")
_DUMP_JSON = RECORDING.name("_C._distributed_c10d._dump_fr_trace_json")
_LEGACY_RECORDING = Feature(
    "the basic adapter sees no NCCL call", _HAS_LEGACY_BACKEND, is_basics=True
)
_DUMP_NCCL = _LEGACY_RECORDING.name("_C._distributed_c10d._dump_nccl_trace")
_DUMP_NCCL_JSON = _LEGACY_RECORDING.name("_C._distributed_c10d._dump_nccl_trace_json")
_CONTEXTS = Feature(
    "a read of NCCL's calls may use the first GPU", _HAS_LEGACY_BACKEND, is_basics=True
)
_HAS_CONTEXT = _CONTEXTS.name("_C._cuda_hasPrimaryContext")
_RECORDER_NAMES = {
    "ProcessGroupGloo": "gloo",
    "ProcessGroupNCCL": "nccl",
    "ProcessGroupNCCL2": "nccl2",
}
_DUMP_XCCL = "_C._distributed_c10d._dump_xccl_trace"
# Torch does not show whether Flight Recorder is on by default, so we go by its version.
RECORDS_BY_DEFAULT = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) >= (2, 9)
BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


class FlightRecorder(NamedTuple):
    """Reads one of torch's Flight Recorders. Each backend may have its own."""

    name: str
    status: Callable[[], bytes]  # This returns JSON without the calls.
    calls: Callable[[bool], bytes]  # This returns a pickle, with stacks if its argument is true.

    @property
    def is_on_device(self) -> bool:
        return self.name != "gloo"

    @property
    def queries_events(self) -> bool:
        return self.name == "nccl"


def flight_recorder(backend: str) -> FlightRecorder | None:
    if not RECORDING or (backend == "nccl" and not _LEGACY_RECORDING):
        return None
    if backend == "xccl":
        return _xccl_recorder() if _has(_DUMP_XCCL) else None
    names = (_DUMP_NCCL, _DUMP_NCCL_JSON) if backend == "nccl" else (_DUMP, _DUMP_JSON)
    pickled, as_json = (each.get() for each in names)
    takes_backend = "backend" in (pickled.__doc__ or "").partition("\n")[0]
    named = {"backend": backend} if takes_backend else {}
    return FlightRecorder(
        backend,
        functools.partial(as_json, False, False, **named),
        lambda with_stacks: pickled(True, with_stacks, False, **named),
    )


def _xccl_recorder() -> FlightRecorder:
    """XCCL's recorder has no function that dumps JSON, so its status comes from a pickle too."""
    dump = operator.attrgetter(_DUMP_XCCL)(torch)

    def status() -> bytes:
        by_group = pickle.loads(dump(False, False, False)).get("pg_status")
        return json.dumps({"pg_status": by_group}).encode()

    return FlightRecorder("xccl", status, lambda with_stacks: dump(True, with_stacks, False))


def flight_recorder_of(group: dist.ProcessGroup, backend: Any) -> FlightRecorder | None:
    """Returns the recorder that holds the calls on one of a group's backends, if any does."""
    name = _RECORDER_NAMES.get(type(backend).__name__)
    with contextlib.suppress(RuntimeError):  # A third party's backend need not have a name.
        name = name or backend.name()
    records_itself = name in ("gloo", "nccl", "xccl")
    return flight_recorder(name) if name and (records_itself or recorder_hook_of(group)) else None


def is_tested(backend: object) -> bool:
    """Returns whether we have tested the basic adapter on this kind of backend."""
    name = _RECORDER_NAMES.get(type(backend).__name__)
    return name == "gloo" or (name is not None and _HAS_NCCL)


def can_dump_stacks() -> bool:
    """Returns whether dumping stacks is cheap. Torch imports its compiler for it, which is slow and
    freezes the compiler's settings."""
    return "torch._inductor.codecache" in sys.modules


def gpu_in_use() -> int | None:
    devices = range(torch.cuda.device_count())
    return next(filter(_HAS_CONTEXT.get(), devices), None) if _CONTEXTS else None


def is_rpc_running() -> bool:
    return bool(_RPC and _HAS_RPC_AGENT.get()())


# A thread that waits for a call on Gloo has its innermost frame in one of these files.
FILES_THAT_WAIT = (
    *("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/graph.py"),
    *("/torch/futures/", "/torch/_ops.py"),
)


def members_of(group: dist.ProcessGroup) -> list[int]:
    """Returns the global ranks of a group that a split has made, before torch registers it."""
    options = getattr(nccl_backend_of(group) if SPLITS else None, "options", None)
    return list(getattr(options, "global_ranks_in_group", ()))


def bucket_limits(model: torch.nn.parallel.DistributedDataParallel) -> tuple[int, int]:
    """Returns the sizes in bytes of DDP's first bucket, and of each later one."""
    later = model.bucket_bytes_cap
    is_default = getattr(model, "bucket_bytes_cap_default", False)
    return _FIRST_BUCKET_BYTES.get() if is_default else later, later


def batches_yielded(iterator: object) -> int:
    return int(getattr(iterator, YIELDED))


def worker_pids(iterator: object) -> list[int]:
    """Returns the pids of a DataLoader iterator's workers, in the order of their ids."""
    return [worker.pid for worker in inspect.getattr_static(iterator, "_workers", ())]


def makers_of_early_batches(iterator: Any) -> list[int]:
    """Returns a worker's id for each batch that has come in ahead of its turn."""
    return [task[0] for task in list(iterator._task_info.values()) if len(task) == 2]


def leaves_store_to_agent(host: str, port: int) -> bool:
    """Returns whether torch leaves the store to torchrun's agent, so that no rank hosts it. Older
    versions do that whatever the store's address."""
    module = sys.modules["torch.distributed.rendezvous"]
    if hasattr(module, "_agent_store_serves"):
        return bool(module._agent_store_serves(host, port))
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def has_changed_reduction(model: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Returns whether the job has given DDP a hook, or has last run it under no_sync()."""
    syncs = model.require_backward_grad_sync and model.require_forward_param_sync
    return not syncs or bool(model._comm_hooks)


def is_fsdp_loaded() -> bool:
    return "torch.distributed.fsdp" in sys.modules


@functools.cache
def fsdp_names() -> tuple[Feature, list[Name]]:
    """Looks up the FSDP methods that make a module's collectives. FSDP must be loaded."""
    # Older versions let torch.compile trace these methods, which a native wrapper would break.
    common = sys.modules.get(f"torch.{_FSDP}._fsdp_common")
    feature = Feature(_FSDP_COST, not hasattr(common, "compiled_autograd_enabled"))
    group = f"{_FSDP}._fsdp_param_group.FSDPParamGroup"
    if (start := feature.name(f"{group}.__init__")).owner is not None and (
        FSDP_MODULE_NAME not in start.get().__code__.co_names
    ):
        feature.missing.append(f"torch.{group}.{FSDP_MODULE_NAME}")
    return feature, [feature.name(f"{group}.{each}") for each in ("unshard", "post_backward")]


def shards_of_gathered_parameters() -> dict[int, torch.Tensor]:
    """Maps the id of each gathered copy of an FSDP2 parameter to this rank's shard of it."""
    states = sys.modules.get("torch.distributed._composable_state")
    return {
        id(gathered): parameter.sharded_param
        for state in list(getattr(states, "_module_state_mapping", {}).values())
        for group in _parameter_groups(state())
        for parameter in group.fsdp_params
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (gathered := getattr(parameter, name, None)) is not None
    }


def _parameter_groups(state: object) -> list[Any]:
    several = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, several or [getattr(state, "_fsdp_param_group", None)]))


def dcp_names(saver: ModuleType) -> tuple[Feature, Name, list[Name]]:
    """Looks up the body of dcp.save, and the methods that hand an async_save to a worker. The
    module is still being imported, so it cannot be found from `torch`."""
    feature, save = Feature("dcp.save fails inside on_hang"), Name(saver, "_save_state_dict")
    if not hasattr(*save):
        feature.missing.append(f"{DCP_SAVER}.{save.attribute}")
    executors = (f"_{kind}BasedAsyncCheckpointExecutor" for kind in ("Thread", "Process"))
    hand_overs = (Name(getattr(saver, each, None), "execute_save") for each in executors)
    return feature, save, [each for each in hand_overs if hasattr(*each)]


def without_plan_cache(planner: _Planner) -> _Planner:
    """Returns a planner that makes its plans afresh, and leaves the cached ones alone."""
    if getattr(planner, "_enable_plan_caching", False):
        planner = copy.copy(planner)
        vars(planner)["_enable_plan_caching"] = False
    return planner


def versions_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Returns how often each tensor has been changed in place, where torch counts that."""
    versions = {}
    for name, tensor in tensors.items():
        with contextlib.suppress(RuntimeError):
            versions[name] = tensor._version
    return versions


def missing_names() -> list[tuple[str, str]]:
    """Returns each private name that this torch lacks, with a text on what the user loses by it.

    Names that only the basic adapter needs are left out.
    """
    return [
        (name, feature.cost)
        for feature in FEATURES
        if not feature.is_basics
        for name in feature.missing
    ]


def missing_for_basic() -> list[tuple[str, str]]:
    """Returns each name that the basic adapter needs and this torch lacks, with what that costs."""
    features = (GROUPS, SHUTDOWN, LOADERS, *(each for each in FEATURES if each.is_basics))
    return [(name, each.cost) for each in features for name in each.missing]


class NewGroup(NamedTuple):
    """Holds the arguments of torch's _new_process_group_helper."""

    name: str
    members: list[int]  # The list is empty for the default group.
    rank: int
    size: int
    backend: str
    store: Any
    timeout: object
    device: torch.device | None
    description: str | None

    @classmethod
    def read(
        cls, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> NewGroup:
        given = inspect.signature(function).bind(*arguments, **keywords).arguments
        return cls(
            str(given["group_name"]),
            list(given["global_ranks_in_group"]),
            given["group_rank"],
            given["group_size"],
            str(given["backend"]),
            given["store"],
            given.get("timeout"),
            given.get("device_id"),
            given.get("group_desc"),
        )


def destroys_whole_world(caller: FrameType) -> bool:
    """Returns whether the caller is a destroy_process_group() that shuts all groups down."""
    return is_c10d(caller) and caller.f_locals.get("pg") is DEFAULT_GROUP.get()


def is_c10d(frame: FrameType) -> bool:
    return frame.f_globals is vars(c10d)


def is_torchs_own(caller: FrameType) -> bool:
    """Returns whether distributed_c10d is on the stack, and so makes this call rather than a
    library."""
    return any(is_c10d(frame) for frame, _ in traceback.walk_stack(caller))


def backends_of(group: dist.ProcessGroup, but_for: Collection[str] = ()) -> list[Any]:
    """Returns the group's backend for each device type that is not in `but_for`."""
    devices = (each for each in _DEVICE_TYPES.of(group) if each.type not in but_for)
    return [_BACKEND_FOR.of(group)(device) for device in devices]


def nccl_backend_of(group: dist.ProcessGroup) -> Any:
    """Returns the group's NCCL backend, or None."""
    return next((each for each in backends_of(group) if "NCCL" in type(each).__name__), None)


def group_of(backend: object) -> dist.ProcessGroup | None:
    """Returns the registered group that this NCCL backend belongs to."""
    return next((each for each in ALL_GROUPS.get() if nccl_backend_of(each) is backend), None)


def ranks_in_world(group: dist.ProcessGroup) -> list[int]:
    """Returns a group's global ranks. Torch still lists a shrunk default group's old ranks."""
    is_default = group is DEFAULT_GROUP.get()
    return list(range(group.size())) if is_default else dist.get_process_group_ranks(group)


def connect_like(
    backend: Any, store: dist.Store, rank: int, size: int, options: Any, device: torch.device
) -> Any:
    """Connects a new NCCL backend of the same kind, with the given options or else the same."""
    own = _options_like(options or backend.options)
    return _make_nccl(type(backend), store, rank, size, own, device)


def _options_like(given: Any) -> Any:
    """Copies NCCL's options, but for the members and the group to split from."""
    own = type(given)(given.is_high_priority_stream)
    own.config = given.config
    setattr(own, _OPTIONS_TIMEOUT.attribute, _OPTIONS_TIMEOUT.of(given))
    return own


def _make_nccl(
    kind: Any, store: dist.Store, rank: int, size: int, options: Any, device: torch.device | None
) -> Any:
    """Makes an NCCL backend. It connects now if given a device, and else in its first call."""
    connects_at_once = "device_id" in (kind.__init__.__doc__ or "")
    made = kind(store, rank, size, options, *([device] if connects_at_once else []))
    if device is not None:
        made.bound_device_id = device
        made.eager_connect_single_device(device)
    return made


def successor_of(backend: Any, store: dist.Store, device: torch.device | None) -> Any:
    """Makes a backend for the same members, with the same options."""
    kind, place = type(backend), (store, backend.rank(), backend.size())
    gloo = kind(*place, timeout_of(backend)) if "Gloo" in kind.__name__ else None
    options = gloo.options if gloo is not None else _options_like(backend.options)
    options.global_ranks_in_group = backend.options.global_ranks_in_group
    options.group_name = backend.options.group_name
    return gloo if gloo is not None else _make_nccl(kind, *place, options, device)


def carrier_of(group: dist.ProcessGroup, backends: Mapping[torch.device, Any]) -> dist.ProcessGroup:
    """Puts backends in a group named like `group`, as only a group can be passed to our C++."""
    carrier: Any = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    carrier.bound_device_id = group.bound_device_id
    types = dist.ProcessGroup.BackendType
    for device, backend in backends.items():
        kind = types.GLOO if "Gloo" in type(backend).__name__ else types.NCCL
        # Our hook on this method would take the carrier for a group of the job's.
        inspect.unwrap(REGISTER_BACKEND.get())(carrier, device, kind, backend)
    carrier._set_group_name(group.group_name)
    carrier._set_group_desc(group.group_desc)
    return carrier  # type: ignore[no-any-return]


@contextlib.contextmanager
def without_recorder_hook(group: dist.ProcessGroup) -> Iterator[None]:
    """Removes Flight Recorder's hook for the block, then attaches it to the new backends."""
    hook: Any = recorder_hook_of(group)
    if hook is not None:
        hook.remove()
    yield
    if hook is not None:
        _HOOKS_BY_GROUP.get()[group] = type(hook).attach(group, ranks_in_world(group))


def backend_for(group: dist.ProcessGroup, device: torch.device) -> Any:
    return _BACKEND_FOR.of(group)(device)


def timeout_of(backend: Any) -> Any:
    return _OPTIONS_TIMEOUT.of(backend.options)


def is_reconfigurable(backend: Any) -> bool:
    return bool(getattr(getattr(backend, "options", None), "enable_reconfigure", False))


def drop_coalesced_calls() -> None:
    """Ends the coalescing blocks that an exception has left open, which would swallow calls."""
    c10d._world.pg_coalesce_state.clear()


def splits_made(backend: Any) -> int | None:
    """Returns how often a backend has been split, or None if it does not count that."""
    counts = _LEGACY_SPLITS and type(backend) is _SPLIT_COUNT.owner
    return int(_SPLIT_COUNT.of(backend)()) if counts else None


def recorder_hook_of(group: dist.ProcessGroup) -> object:
    """Returns Flight Recorder's hook on the group, or None."""
    return _HOOKS_BY_GROUP.get().get(group) if RECORDER_HOOKS else None


# ---- What a step may leave behind in models and optimizers


# A module has its children, buffers, parameters and mode in these attributes.
MODULE_ATTRIBUTES = ("_modules", "_buffers", "_parameters", "training")


def versions_in(parameters: list[torch.Tensor]) -> list[int]:
    return [each._version for each in parameters]


def version_of_gradient(grad: torch.Tensor) -> int:
    """Counts a gradient's in-place changes, with those that FSDP2 makes to its local part."""
    local = grad if type(grad) is torch.Tensor else getattr(grad, "_local_tensor", grad)
    return grad._version + local._version


def buffer_names(module: torch.nn.Module) -> list[str]:
    return list(module._buffers.keys())


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def number_of(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def steps_in_backward(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def forget_loss_scale(optimizer: torch.optim.Optimizer) -> None:
    """Removes what a GradScaler sets on a fused optimizer, or the next step is scaled twice."""
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


def communication_hooks(model: Any) -> list[tuple[Callable[..., Any], object]]:
    return list(getattr(model, "_comm_hooks", ()))


def hook_runs_optimizer(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", "").endswith(("optimizer_overlap_hooks", "ddp_zero_hook"))


def option_that_outlives_a_step(model: Any) -> str:
    """Names an option of this DDP model whose state reset_ddp cannot reset, or returns ""."""
    if model.static_graph:
        return "static_graph"
    if model._join_config.enable:
        return "join()"
    if model.mixed_precision is not None:
        return "mixed_precision"
    return "delay_all_reduce_named_params" if model._delay_all_reduce_params else ""


def has_synced(model: Any) -> bool:
    """Returns whether DDP's last forward pass was one whose gradients are reduced."""
    return bool(model.require_forward_param_sync)


def sync_flags_of(model: Any) -> tuple[bool, bool]:
    return model.require_forward_param_sync, model.require_backward_grad_sync


def reset_ddp(model: Any, flags: tuple[bool, bool]) -> None:
    model._update_process_group(model.process_group)
    model.require_forward_param_sync, model.require_backward_grad_sync = flags


def mark_as_used(model: Any, parameters: list[torch.Tensor]) -> None:
    """Runs a backward pass through each parameter, so that DDP will reduce its gradient. DDP
    reduces only the gradients that it has seen being made, and its reset forgets which."""
    own = set(map(id, model.parameters()))
    for each in parameters:
        if id(each) in own and each.requires_grad:
            kept, each.grad = each.grad, None
            torch.autograd.backward(each, torch.zeros_like(each))
            each.grad = kept


def has_rebuilt_buckets(model: Any) -> bool:
    return bool(model._has_rebuilt_buckets)


def rebuild_buckets(model: Any) -> None:
    """Puts DDP's buckets in the order of the last backward pass, if that is still due."""
    if not model._has_rebuilt_buckets:
        model._has_rebuilt_buckets = model.reducer._rebuild_buckets()


def rebuild_buckets_afresh(model: Any) -> None:
    """Gives all ranks' buckets the model's order, until the next backward pass finds a better."""
    model.reducer._push_all_rebuilt_params()
    model.reducer._rebuild_buckets()
    model._update_process_group(model.process_group)


def is_fsdp1(module: torch.nn.Module) -> bool:
    return is_fsdp_loaded() and isinstance(module, dist.fsdp.FullyShardedDataParallel)


def is_sharded(module: torch.nn.Module) -> bool:
    return is_fsdp_loaded() and isinstance(module, dist.fsdp.FSDPModule)


def is_sharded_class(kind: type) -> bool:
    return hasattr(kind, "_get_fsdp_state")


def fsdp_accumulation(sharded: list[Any]) -> list[tuple[object, str, Any]]:
    """Lists FSDP2's unreduced gradients, and its switches for them, as owner, name and value."""
    found: list[tuple[object, str, Any]] = []
    for state in dict.fromkeys(each._get_fsdp_state() for each in sharded):
        for group in _parameter_groups(state):
            found.append((group, "reduce_grads", group.reduce_grads))
            found.append((group, "all_reduce_grads", group.all_reduce_grads))
            if getattr(group, "_post_backward_pending", False):
                found.append((group, "_post_backward_pending", True))
            if (partial := group._partial_reduce_output) is not None:
                found.append((group, "_partial_reduce_output", partial))
                if layout := getattr(group, "_partial_reduce_output_layout", None):
                    found.append((group, "_partial_reduce_output_layout", dict(layout)))
            for parameter in group.fsdp_params:
                own = vars(parameter)
                gathered = own.get("_unsharded_param")
                if gathered is not None and gathered.grad is not None:
                    found.append((gathered, "grad", gathered.grad))
                if (grad := own.get("unsharded_accumulated_grad")) is not None:
                    found.append((parameter, "unsharded_accumulated_grad", grad))
    return found


def can_reset_fsdp() -> bool:
    return hasattr(dist.fsdp.FSDPModule, "reset_iter_state")


def reset_fsdp(modules: list[Any]) -> None:
    """Shards each FSDP2 model again, and drops the gradients that it has yet to reduce."""
    sharded = [(each, each._get_fsdp_state()) for each in modules if is_sharded(each)]
    for group in (group for _, state in sharded for group in _parameter_groups(state)):
        group._all_gather_result = None  # The reset would wait for this call, and raise its error.
        for parameter in group.fsdp_params:
            if (gathered := getattr(parameter, "_unsharded_param", None)) is not None:
                gathered.grad = None
            if "unsharded_accumulated_grad" in vars(parameter):
                parameter.unsharded_accumulated_grad = None
    for module, state in sharded:
        if state._is_root:
            module.reset_iter_state()
