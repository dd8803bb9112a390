#pragma once

// This file has every name of torch's that is private, or that only some versions have. No other
// file may use one: `make lint` compiles with access control on. Each WATCHDOG_PRIVATE line defines
// a function that returns the line's expression, in which `it` is the argument. If this torch lacks
// the name, the line's Feature is off, and the function must not be called.

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <chrono>
#include <concepts>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <vector>

// A pre-release may lack parts of its version, so we test for headers and not for versions. NCCL's
// backends take seconds to parse, so only the unit that needs them sets WATCHDOG_NCCL_BACKENDS.
#if defined(WATCHDOG_NCCL_BACKENDS) && __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#define WATCHDOG_LEGACY_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif
#if defined(WATCHDOG_NCCL_BACKENDS) && !defined(WATCHDOG_WITHOUT_NCCL2) && \
    __has_include(<torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>)
#define WATCHDOG_NCCL2
#include <torch/headeronly/version.h>

#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
#endif
#if defined(WATCHDOG_NCCL) && !defined(WATCHDOG_WITHOUT_NCCL2) && \
    __has_include(<torch/csrc/distributed/c10d/hooks/FlightRecorderHook.hpp>)
#define WATCHDOG_RECORDER_HOOK
#include <torch/csrc/distributed/c10d/hooks/FlightRecorderHook.hpp>
#endif

// These declarations stand in for headers of libtorch_python's, which would need Python's headers
// and pybind11's. Each must keep the mangled name and the layout of torch's own.
namespace pybind11 {
class handle {
 public:
  void* object;
};
} // namespace pybind11
namespace torch {
struct PyTorchError : std::exception {
  explicit PyTorchError(std::string text) : msg(std::move(text)) {}
  virtual void* python_type() = 0;
  const char* what() const noexcept override {
    return msg.c_str();
  }
  std::string msg;
};
void translate_exception_to_python(const std::exception_ptr&);
namespace jit {
// The destructor makes the ABI return this struct through memory, as it does pybind11::object.
struct NewReference : pybind11::handle {
  ~NewReference() {} // NOLINT(modernize-use-equals-default)
};
c10::IValue toIValue(pybind11::handle, const c10::TypePtr&, std::optional<int32_t>);
NewReference toPyObject(c10::IValue);
} // namespace jit
} // namespace torch

// Both macros define name(owner), which returns `expression`, and nameExists. Their last argument
// is the expression's type. Only WATCHDOG_PRIVATE turns a feature off if the name is missing.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define WATCHDOG_OPTIONAL(name, Owner, expression, ...)        \
  template <typename T = Owner>                                \
  constexpr bool name##Exists = requires(T& it) {              \
    { expression } -> std::convertible_to<__VA_ARGS__>;        \
  };                                                           \
  template <typename T = Owner>                                \
  __VA_ARGS__ name(const std::type_identity_t<T>& owner) {     \
    [[maybe_unused]] auto& it = const_cast<T&>(owner);         \
    if constexpr (name##Exists<T>) {                           \
      return expression;                                       \
    } else {                                                   \
      throw std::logic_error("this torch lacks " #expression); \
    }                                                          \
  }
#define WATCHDOG_PRIVATE(feature, name, Owner, expression, ...) \
  WATCHDOG_OPTIONAL(name, Owner, expression, __VA_ARGS__)       \
  inline const bool name##IsNoted =                             \
      name##Exists<> || noteMissing(Feature::feature, #Owner ", " #expression);
// NOLINTEND(bugprone-macro-parentheses)

namespace watchdog {

// A feature is a part of the watchdog that needs private names. Its text says what its loss costs.
struct Feature {
  static constexpr std::string_view Calls = "no call is watched";
  static constexpr std::string_view Gloo = "calls on Gloo are not watched";
  static constexpr std::string_view LegacyNccl = "calls on the older NCCL backend are not watched";
  static constexpr std::string_view Nccl2 = "calls on nccl2 are not watched";
  static constexpr std::string_view Repair =
      "watchdog.step() raises where it would replace a backend";
  static constexpr std::string_view TimeoutDump =
      "Flight Recorder's dump is not written at a verdict";
  static constexpr std::string_view LateTransfers =
      "after a late enable(), sends and receives on nccl2 are not counted";
};

// Returns each name that this torch lacks, with its feature, as noted while the adapter loads.
inline auto& missingNames() {
  static auto* const names = new std::vector<std::pair<std::string, std::string>>;
  return *names;
}

inline bool noteMissing(std::string_view feature, const char* name) {
  missingNames().emplace_back(name, feature);
  return false;
}

inline bool isAvailable(std::string_view feature) {
  return std::ranges::none_of(missingNames(), [&](const auto& it) { return it.second == feature; });
}

} // namespace watchdog

namespace watchdog::torch_private {

// We intercept this operator to see that a thread waits for the GPU in Tensor.item().
constexpr const char* kReadScalar = "aten::_local_scalar_dense";

// Through these functions, a C++ extension can run a group's calls without our knowledge.
constexpr const char* kReplayGraph = "_ZN2at4cuda9CUDAGraph6replayEv";
constexpr const char* kGetRawGraph = "_ZN2at4cuda9CUDAGraph14raw_cuda_graphEv";
constexpr const char* kGetRawGraphExec = "_ZN2at4cuda9CUDAGraph19raw_cuda_graph_execEv";
constexpr const char* kGetLegacyCommunicator = "_ZN4c10d16ProcessGroupNCCL10getCommPtrEv";
constexpr const char* kGetNccl2Communicator = "_ZNK4c10d5nccl216ProcessGroupNCCL10getCommPtrEv";

using Milliseconds = std::chrono::milliseconds;
using Instant = std::chrono::steady_clock::time_point;

using PythonError = torch::PyTorchError;
constexpr auto setPythonError = torch::translate_exception_to_python;

// Returns a new reference to a Python object, from which `unbox()` gets the ProcessGroup or Work.
// Callers of box() and unbox() must hold the GIL.
template <typename T>
void* box(c10::intrusive_ptr<T> object) {
  return torch::jit::toPyObject(c10::IValue(std::move(object))).object;
}

// Returns the ProcessGroup or Work inside an object that Python got from their `boxed()` method.
template <typename T>
c10::intrusive_ptr<T> unbox(void* boxed) {
  const c10::TypePtr type = c10::getCustomClassType<c10::intrusive_ptr<T>>();
  return torch::jit::toIValue({boxed}, type, std::nullopt).template toCustomClass<T>();
}

// clang-format off
// NOLINTBEGIN(bugprone-throwing-static-initialization)

using BackendsByDevice = std::unordered_map<c10::DeviceType, c10::intrusive_ptr<c10d::Backend>>;
WATCHDOG_PRIVATE(Calls, keyExtractor, c10::OperatorHandle, it.operatorDef_->op.dispatchKeyExtractor_, c10::DispatchKeyExtractor&)
WATCHDOG_OPTIONAL(keysOnCpu, c10::DispatchKeyExtractor, it.nonFallthroughKeysPerBackend_[0], c10::DispatchKeySet&)
WATCHDOG_OPTIONAL(hasKeysByBackend, c10::DispatchKeyExtractor, it.requiresBitsetPerBackend_, bool&)
WATCHDOG_PRIVATE(Calls, slots, c10::ivalue::Object, it.slots_, std::vector<c10::IValue>&)
WATCHDOG_PRIVATE(Calls, pointerIn, c10::IValue, it.payload.u.as_intrusive_ptr, c10::intrusive_ptr_target*)
WATCHDOG_PRIVATE(Calls, backends, c10d::ProcessGroup, it.deviceTypeToBackend_, BackendsByDevice&)
using BackendsByType = std::unordered_map<c10d::ProcessGroup::BackendType, c10::intrusive_ptr<c10d::Backend>>;
WATCHDOG_PRIVATE(Repair, backendsByType, c10d::ProcessGroup, it.backendTypeToBackend_, BackendsByType&)
WATCHDOG_PRIVATE(Calls, reduceOpType, c10d::ReduceOp, it.op_, c10d::ReduceOp::RedOpType)
WATCHDOG_PRIVATE(Calls, rank, c10d::Work, it.rank_, int)
WATCHDOG_PRIVATE(Calls, opType, c10d::Work, it.opType_, c10d::OpType)
WATCHDOG_OPTIONAL(timeoutOfWork, c10d::Work, it.getTimeout(), Milliseconds)
WATCHDOG_OPTIONAL(hasFutureResult, c10d::Work, it.hasFutureResult(), bool)

namespace gloo {

using Backend = c10d::ProcessGroupGloo;
using WorkPtr = c10::intrusive_ptr<Backend::AsyncWork>;
WATCHDOG_PRIVATE(Gloo, collectiveCount, Backend, it.collectiveCounter_, uint64_t)
WATCHDOG_PRIVATE(Gloo, callCount, Backend, it.seq_, uint64_t)
WATCHDOG_PRIVATE(Gloo, timeout, Backend, it.options_->timeout, Milliseconds)
WATCHDOG_PRIVATE(Gloo, store, Backend, static_cast<const T::GlooStore&>(*it._getStore())._getStore(), c10::intrusive_ptr<c10d::Store>)
WATCHDOG_PRIVATE(Gloo, threads, Backend, it.threads_, std::vector<std::thread>&)
WATCHDOG_PRIVATE(Gloo, contexts, Backend, it.contexts_, const std::vector<std::shared_ptr<::gloo::Context>>&)
WATCHDOG_PRIVATE(Gloo, queueMutex, Backend, it.workMutex_, std::mutex&)
WATCHDOG_PRIVATE(Gloo, queued, Backend, it.workQueue_, const std::deque<WorkPtr>&)
WATCHDOG_PRIVATE(Gloo, running, Backend, it.workInProgress_, const std::vector<WorkPtr>&)
WATCHDOG_PRIVATE(Gloo, callNumber, Backend::AsyncWork, it.seq_, uint64_t)
WATCHDOG_PRIVATE(Gloo, workMutex, c10d::Work, it.mutex_, std::mutex&)
WATCHDOG_PRIVATE(Gloo, isCompleted, c10d::Work, it.completed_, bool&)
WATCHDOG_PRIVATE(Gloo, error, c10d::Work, it.exception_, std::exception_ptr&)
WATCHDOG_PRIVATE(Gloo, completion, c10d::Work, it.cv_, std::condition_variable&)

} // namespace gloo

#ifdef WATCHDOG_LEGACY_NCCL
namespace legacy {

using Backend = c10d::ProcessGroupNCCL;
using Work = Backend::WorkNCCL;
using Communicator = c10d::NCCLComm;
using Communicators = std::unordered_map<std::string, std::shared_ptr<Communicator>>;
using Streams = std::unordered_map<std::string, at::cuda::CUDAStream>;
using ErrorCheck = std::exception_ptr (*)(std::shared_ptr<Communicator>&);
WATCHDOG_PRIVATE(LegacyNccl, number, Backend, it.local_id_, size_t)
WATCHDOG_PRIVATE(LegacyNccl, collectiveCount, Backend, it.seqCollective_, uint64_t)
WATCHDOG_PRIVATE(LegacyNccl, transferCount, Backend, it.seqP2P_, uint64_t)
WATCHDOG_PRIVATE(LegacyNccl, isEager, Backend, it.eagerInit_, bool)
WATCHDOG_PRIVATE(LegacyNccl, isCoalescing, Backend, it.coalescing_state_ != 0, bool)
WATCHDOG_PRIVATE(LegacyNccl, blocksInWait, Backend, it.blockingWait_, bool)
WATCHDOG_PRIVATE(LegacyNccl, hasEnded, Backend, it.terminateProcessGroup_.load(), bool)
WATCHDOG_PRIVATE(LegacyNccl, options, Backend, *it.options_, const Backend::Options&)
WATCHDOG_PRIVATE(LegacyNccl, extraTimeout, Backend, it.ephemeralTimeoutActive_, Milliseconds)
WATCHDOG_PRIVATE(LegacyNccl, errorHandling, Backend, it.asyncErrorHandling_, c10d::ErrorHandlingMode&)
WATCHDOG_PRIVATE(LegacyNccl, dumpTime, Backend, it.heartbeatMonitor_->waitTimeoutDumpInMilSec_, int&)
WATCHDOG_PRIVATE(LegacyNccl, monitorKills, Backend, it.heartbeatMonitor_->watchdogHeartbeatMonitorEnabled_, bool&)
WATCHDOG_PRIVATE(LegacyNccl, dumpIsSignalled, Backend, it.shouldDump_.load(), bool)
WATCHDOG_PRIVATE(LegacyNccl, worksMutex, Backend, it.workMetaListMutex_, std::mutex&)
WATCHDOG_PRIVATE(LegacyNccl, works, Backend, it.workMetaList_, std::list<Work>&)
WATCHDOG_PRIVATE(LegacyNccl, communicatorsMutex, Backend, it.mutex_, std::mutex&)
WATCHDOG_PRIVATE(LegacyNccl, communicators, Backend, it.devNCCLCommMap_, const Communicators&)
WATCHDOG_PRIVATE(LegacyNccl, newCommunicators, Backend, it.inInitializationCommMap_, const Communicators&)
WATCHDOG_PRIVATE(LegacyNccl, streams, Backend, it.ncclStreams_, const Streams&)
WATCHDOG_PRIVATE(LegacyNccl, errorCheck, Backend, &T::checkForNCCLErrorsInternal, ErrorCheck)
WATCHDOG_PRIVATE(LegacyNccl, startTime, Work, it.workStartTime_, Instant)
WATCHDOG_PRIVATE(LegacyNccl, timeout, Work, it.opTimeout_, Milliseconds&)
WATCHDOG_PRIVATE(LegacyNccl, endEvent, Work, it.ncclEndEvent_, const std::shared_ptr<at::cuda::CUDAEvent>&)
WATCHDOG_OPTIONAL(isTransfer, Work, it.isP2P_, bool)
WATCHDOG_PRIVATE(LegacyNccl, communicatorMutex, Communicator, it.mutex_, std::recursive_mutex&)
WATCHDOG_PRIVATE(LegacyNccl, isAborted, Communicator, it.aborted_, bool)
WATCHDOG_PRIVATE(LegacyNccl, handle, Communicator, it.ncclComm_, ncclComm_t)

WATCHDOG_PRIVATE(TimeoutDump, dumpsOnTimeout, Backend, it.heartbeatMonitor_->dumpOnTimeoutOrEx_, bool)
WATCHDOG_PRIVATE(TimeoutDump, stopMonitor, Backend, it.heartbeatMonitor_->stop(), void)
WATCHDOG_PRIVATE(TimeoutDump, dumpWithStacks, Backend, it.dumpDebuggingInfo(true), bool)
WATCHDOG_PRIVATE(TimeoutDump, dumpWithoutStacks, Backend, it.dumpDebuggingInfo(false), bool)

} // namespace legacy
#endif

#ifdef WATCHDOG_NCCL2
namespace nccl2 {

using Backend = c10d::nccl2::ProcessGroupNCCL;
using Work = c10d::nccl2::WorkNCCL;
using Api = c10d::nccl2::DefaultNcclApi;
// Torch exports no type_info for these classes, so we compare their mangled names.
constexpr std::string_view kApiTypeName = "N4c10d5nccl214DefaultNcclApiE";
constexpr std::string_view kWorkTypeName = "N4c10d5nccl28WorkNCCLE";
constexpr std::string_view kErrorTypeName = "N4c10d5nccl213NCCLExceptionE";
WATCHDOG_PRIVATE(Nccl2, collectiveCount, Backend, it.sequence_number_, uint64_t)
WATCHDOG_PRIVATE(Nccl2, isSetUp, Backend, it.init_state_ != T::InitializationState::UNINITIALIZED, bool)
WATCHDOG_PRIVATE(Nccl2, isCoalescing, Backend, it.coalescing_batch_.has_value(), bool)
WATCHDOG_PRIVATE(Nccl2, blocksInWait, Backend, it.blocking_wait_, bool)
WATCHDOG_PRIVATE(Nccl2, hasEnded, Backend, it.shutdown_, std::atomic<bool>&)
WATCHDOG_PRIVATE(Nccl2, options, Backend, *it.options_c10d_, const Backend::Options&)
WATCHDOG_PRIVATE(Nccl2, extraTimeout, Backend, it.ephemeral_timeout_active_, Milliseconds)
WATCHDOG_PRIVATE(Nccl2, errorHandling, Backend, const_cast<c10d::ErrorHandlingMode&>(it.async_error_handling_), c10d::ErrorHandlingMode&)
WATCHDOG_PRIVATE(Nccl2, handle, Backend, it.nccl_comm_, ncclComm_t&)
WATCHDOG_PRIVATE(Nccl2, withdrawHandle, Backend, it.retireComm(), void)
WATCHDOG_PRIVATE(Nccl2, api, Backend, it.nccl_api_, std::shared_ptr<c10d::nccl2::NcclApi>&)
WATCHDOG_PRIVATE(Nccl2, ownStream, Backend, it.internal_stream_, const std::optional<at::cuda::CUDAStream>&)
WATCHDOG_PRIVATE(Nccl2, failedWaitMutex, Backend, it.reconfigure_mutex_, std::mutex&)
WATCHDOG_PRIVATE(Nccl2, worksMutex, Backend, it.workq_.work_queues_mutex_, std::mutex&)

// Torch 2.15 moved a Work's fields into a shared state, which its queue of Works holds too. Of
// these overloads, only those that fit this torch exist.
auto streamIn(auto& work) -> decltype((work.state_->stream)) { return work.state_->stream; }
auto startIn(auto& work) -> decltype((work.state_->workStartTime)) { return work.state_->workStartTime; }
auto timeoutIn(auto& work) -> decltype((work.state_->timeout)) { return work.state_->timeout; }
auto streamIn(auto& work) -> decltype((work.stream_)) { return work.stream_; }
auto startIn(auto& work) -> decltype((work.work_start_time_)) { return work.work_start_time_; }
auto timeoutIn(auto& work) -> decltype((work.timeout_ms_)) { return work.timeout_ms_; }
auto startIn(auto& queued) -> decltype((queued.state->workStartTime)) { return queued.state->workStartTime; }
auto timeoutIn(auto& queued) -> decltype((queued.state->timeout)) { return queued.state->timeout; }
auto startIn(auto& queued) -> decltype((queued->work_start_time_)) { return queued->work_start_time_; }
auto timeoutIn(auto& queued) -> decltype((queued->timeout_ms_)) { return queued->timeout_ms_; }
WATCHDOG_PRIVATE(Nccl2, stream, Work, streamIn(it), at::cuda::CUDAStream)
WATCHDOG_PRIVATE(Nccl2, startTime, Work, startIn(it), Instant)
WATCHDOG_PRIVATE(Nccl2, timeout, Work, timeoutIn(it), Milliseconds&)
WATCHDOG_PRIVATE(Nccl2, queuedStart, Backend, startIn(it.workq_.stream_work_queues_.begin()->second.c.front()), Instant)
WATCHDOG_PRIVATE(Nccl2, queuedTimeout, Backend, timeoutIn(it.workq_.stream_work_queues_.begin()->second.c.front()), Milliseconds&)

// Torch defines WorkNCCL::Events in a source file, so no compiler can check this copy of its layout.
// The copy is used only up to the last version that it was compared with.
struct Events {
  const void* pool; // These two are a std::weak_ptr.
  const void* poolCounts;
  unsigned char isTimed;
  const at::cuda::CUDAEvent* start; // These two are each a std::unique_ptr.
  const at::cuda::CUDAEvent* end;
};
WATCHDOG_OPTIONAL(eventPool, Backend, it.getEventPool().get(), const void*)
WATCHDOG_OPTIONAL(eventsAddress, Work, it.state_->events.get(), const void*)
WATCHDOG_OPTIONAL(isTimed, Work, it.state_->timingEnabled, bool)
WATCHDOG_OPTIONAL(eventsOwner, Work, it.state_->events, std::shared_ptr<const void>)
// Torch's queue of Works holds a second reference to the state until it has seen the call end.
WATCHDOG_OPTIONAL(isQueued, Work, it.state_.use_count() > 1, bool)
constexpr bool kMayKnowEvents = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR <= 16 && eventPoolExists<> && eventsAddressExists<> && isTimedExists<>;

// Returns null if the Work's events do not look as expected. `kMayKnowEvents` must be true.
inline const Events* eventsOf(const Backend& backend, const Work& work) {
  const auto* events = static_cast<const Events*>(eventsAddress(work));
  return events != nullptr && events->pool == eventPool(backend) && (events->isTimed != 0) == isTimed(work) && events->start != nullptr && events->end != nullptr ? events : nullptr;
}

// Gives `visit` the start and the timeout of each Work that torch's own watchdog still times.
template <typename T, typename Visit>
void visitQueuedWorks(T& backend, const Visit& visit) {
  if constexpr (queuedStartExists<T> && queuedTimeoutExists<T>) {
    for (auto& [onStream, queue] : backend.workq_.stream_work_queues_) {
      for (auto& work : queue.c) {
        visit(startIn(work), timeoutIn(work));
      }
    }
  }
}

} // namespace nccl2
#endif

// Newer versions of torch record nccl2's calls in Flight Recorder, through a hook. We detect them
// by the four-argument try_dump_fr_trace_file(), which was added together with that hook.
namespace recorder {

using namespace c10d; // NOLINT(google-build-using-namespace): a missing name must not be an error
template <typename Name = std::string>
constexpr bool kRecordsNccl2 = requires(Name backend) { try_dump_fr_trace_file(true, true, true, backend); };

template <typename Name>
bool dump([[maybe_unused]] bool withStacks, [[maybe_unused]] bool onlyActive, [[maybe_unused]] const Name& backend) {
  if constexpr (kRecordsNccl2<Name>) {
    return try_dump_fr_trace_file(true, withStacks, onlyActive, backend);
  }
  return false;
}

#ifdef WATCHDOG_RECORDER_HOOK
using Hook = c10d::FlightRecorderHook;
WATCHDOG_OPTIONAL(transferCount, Hook, it.p2p_seq_, size_t)
inline const bool countsTransfers = kRecordsNccl2<> && (transferCountExists<> || noteMissing(Feature::LateTransfers, "c10d::FlightRecorderHook, it.p2p_seq_"));
#endif

} // namespace recorder

// NOLINTEND(bugprone-throwing-static-initialization)
// clang-format on

} // namespace watchdog::torch_private
