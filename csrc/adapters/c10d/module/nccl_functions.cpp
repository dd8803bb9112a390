#include "adapters/c10d/module/nccl_functions.h"

#include <c10/cuda/CUDAGuard.h>

#include "adapters/c10d/common/torch_private.h"
#include "adapters/c10d/module/groups.h"
#include "adapters/c10d/nccl/graphs.h"
#include "adapters/c10d/nccl/lookout.h"
#include "adapters/c10d/nccl/nccl_lane.h"
#include "core/base/detached.h"
#include "core/host/host.h"
#include "core/monitor/runtime.h"

namespace watchdog {
namespace {

class LookoutAdapter final : public Adapter {
 public:
  void start(std::shared_ptr<Recorder> recorder, Notify /*notify*/) override {
    const auto announceAbort = [monitor = Runtime::current().monitor](Millis faultAt) {
      if (monitor) {
        monitor->announceAbort(faultAt);
      }
    };
    setLookoutPost({std::move(recorder), announceAbort});
  }
  void stopRaising() override {
    removeAbortHandler();
  }
  void stop() override {
    removeAbortHandler();
    setLookoutPost({});
    GraphPlan::abandonAll();
  }
  void abandon() override {
    abandonLookout();
  }
};

NcclLane* ncclLaneOf(c10d::ProcessGroup& group) {
  BackendLane* lane = laneFor(group, c10::kCUDA);
  return lane != nullptr && lane->has(Trait::OrderedByStream) ? static_cast<NcclLane*>(lane)
                                                              : nullptr;
}

// Shuts down a group's NCCL backend, and stops waiting for that soon after a verdict. Returns
// false, having shut down nothing, if the caller should use torch's own shutdown.
bool shutDown(c10d::ProcessGroup& group) {
  const auto [recorder, monitor] = Runtime::current();
  if (monitor && hasGpuFailed()) {
    const GilReleased released;
    monitor->flush(); // We tell the peers first, as torch's shutdown may crash on a failed GPU.
    return false;
  }
  for (const auto& lane :
       recorder && recorder->raises ? lanesOfGroup(group) : std::vector<std::shared_ptr<Lane>>{}) {
    if (lane->has(Trait::OrderedByStream) && lane->canFail() &&
        !lane->has(Trait::OwnerKeepsDeadline)) {
      const auto owned = c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(&group);
      const GilReleased released;
      static_cast<NcclLane&>(*lane).shutDown(owned);
      return true;
    }
  }
  return false;
}

bool holdOffAbort(c10d::ProcessGroup& group) {
  NcclLane* lane = ncclLaneOf(group);
  const GilReleased released;
  return lane == nullptr || lane->self()->holdOffAbort();
}

void allowAbort(c10d::ProcessGroup& group) {
  if (NcclLane* lane = ncclLaneOf(group)) {
    const GilReleased released;
    lane->self()->allowAbort();
  }
}

void loseCount(c10d::ProcessGroup& group) {
  if (NcclLane* lane = ncclLaneOf(group)) {
    lane->loseCount();
  }
}

void openBlock(c10d::ProcessGroup& group) {
  if (NcclLane* lane = ncclLaneOf(group)) {
    lane->openBlock();
  }
}

OwnedWork unboxWork(PythonObject boxed) {
  return std::make_shared<WorkPtr>(torch_private::unbox<c10d::Work>(boxed));
}

PythonObject closeBlock(c10d::ProcessGroup& group, const std::function<OwnedWork()>& end) {
  const auto endCoalescing = [&] {
    const OwnedWork given = end();
    return given ? *static_cast<WorkPtr*>(given.get()) : nullptr;
  };
  WorkPtr work;
  if (NcclLane* lane = ncclLaneOf(group)) {
    const GilReleased released;
    work = lane->self()->closeBlock(endCoalescing);
  } else {
    work = endCoalescing();
  }
  return work ? torch_private::box(std::move(work)) : nullptr;
}

// Returns false for a graph captured before the latest enable(), whose collectives we do not know.
bool isCurrent(const GraphPlan* plan) {
  return plan != nullptr && !plan->isStale();
}

void loseCountInGraph(const GraphPlan* plan) {
  if (isCurrent(plan)) {
    plan->loseCount();
  } else if (const auto recorder = Runtime::current().recorder) {
    NcclLane::noteUnseenReplay(*recorder);
  }
}

void replay(const GraphPlan* plan, const std::function<void()>& launch) {
  if (!isCurrent(plan)) {
    loseCountInGraph(plan);
    launch();
    return;
  }
  const GilReleased released;
  plan->replay(launch);
}

// Waits, for a limited time, until the GPU has reached the stuck call. The GPU may be steps behind
// the host, and still changing the weights that on_hang is about to save.
void awaitStuckCall(const std::string& group, uint64_t seq) {
  const auto recorder = Runtime::current().recorder;
  if (!recorder) {
    return;
  }
  const GilReleased released;
  const auto isBehind = [&](const std::shared_ptr<Lane>& lane) {
    const auto* nccl = dynamic_cast<const NcclLane*>(lane.get());
    return nccl != nullptr && !lane->closed && lane->info.label == group && !nccl->hasReached(seq);
  };
  const auto lanes = recorder->lanes();
  pollUntil(std::min(kDeviceCatchUpTime, recorder->processState().settings.rescueTime / 4), [&] {
    return std::none_of(lanes.begin(), lanes.end(), isBehind);
  });
}

// Returns a stream of our own, because one from torch's pool might be the one that is stuck.
uintptr_t spareStream(int device) {
  static auto* const streams = new std::map<int, cudaStream_t>;
  cudaStream_t& stream = (*streams)[device];
  const GilReleased released;
  const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(device));
  C10_CUDA_CHECK(
      stream != nullptr ? cudaSuccess : cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return reinterpret_cast<uintptr_t>(stream);
}

void noteSetUpDevice(int device) {
  if (const auto recorder = Runtime::current().recorder) {
    const GilReleased released;
    noteDevice(*recorder, static_cast<c10::DeviceIndex>(device));
  }
}

} // namespace

const NcclFunctions& openNccl() {
  setStreamEvents(torchStreamEvents());
  static LookoutAdapter lookout;
  Runtime::add(lookout);
  static NcclFunctions functions{
      .shutDown = shutDown,
      .holdOffAbort = holdOffAbort,
      .allowAbort = allowAbort,
      .loseCount = loseCount,
      .openBlock = openBlock,
      .closeBlock = closeBlock,
      .unboxWork = unboxWork,
      .prepareCapture = GraphPlan::prepare,
      .beginCapture = GraphPlan::begin,
      .endCapture = GraphPlan::end,
      .loseCountInGraph = loseCountInGraph,
      .replay = replay,
      .setEstimating = [](bool estimating) { NcclLane::isEstimating = estimating; },
      .awaitStuckCall = awaitStuckCall,
      .spareStream = spareStream,
      .noteDevice = noteSetUpDevice};
#ifdef WATCHDOG_RECORDER_HOOK
  namespace recorder = torch_private::recorder;
  functions.hookType = recorder::countsTransfers ? &typeid(recorder::Hook) : nullptr;
  functions.recordedTransfers = [](void* hook) {
    return recorder::transferCount(*static_cast<recorder::Hook*>(hook));
  };
#endif
  return functions;
}

} // namespace watchdog
