// This file has the methods of NcclLane that look for GPU faults and for calls that bypass us.
#include "adapters/c10d/nccl/nccl_lane.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

// No call can end on a failed GPU, and there is nothing to abort. We stop watching its groups, and
// torch then raises CUDA's error or ends the process.
void giveUpGpu(Recorder& recorder) {
  recorder.update([](auto& processState) {
    processState.gpuFault =
        cat(describeGpuFault(), ", on GPU ", processState.device,
            processState.gpu.empty() ? "" : cat(" (", processState.gpu, ')'));
  });
  for (const auto& lane : NcclLane::openIn(recorder)) {
    lane->closed = true;
    lane->standDown();
  }
}

} // namespace

std::vector<std::shared_ptr<NcclLane>> NcclLane::openIn(const Recorder& recorder) {
  std::vector<std::shared_ptr<NcclLane>> open;
  for (const auto& lane : recorder.lanes()) {
    if (auto nccl = std::dynamic_pointer_cast<NcclLane>(lane);
        nccl && !nccl->closed && !nccl->isGone()) {
      open.push_back(std::move(nccl));
    }
  }
  return open;
}

void NcclLane::noteUnseenReplay(const Recorder& recorder) {
  for (const auto& lane : openIn(recorder)) {
    if (lane->wasUsedUnwatched_) {
      lane->loseCount();
    }
  }
}

void NcclLane::loseCount() {
  if (!uncounted.exchange(true)) {
    transfers.loseCount();
    recorder->update([](auto&) {}); // An update makes the monitor tell the other ranks at once.
  }
}

// The reads are in this order so that a launch on another thread is never taken for an unseen call.
// Such a launch is either still under way, or has changed `seenCalls_`.
void NcclLane::checkCount() {
  const uint64_t seen = seenCalls_;
  if (backend_->callCount() != seen && launches_ == 0 && seenCalls_ == seen) [[unlikely]] {
    loseCount();
  }
}

bool NcclLane::checkGpu() const {
  const int device = device_ >= 0 ? device_.load() : recorder->processState().device;
  if (device >= 0) {
    probeGpu(static_cast<c10::DeviceIndex>(device));
  }
  if (hasGpuFailed() && (!closed || recorder->processState().gpuFault.empty())) {
    giveUpGpu(*recorder);
  }
  return !hasGpuFailed();
}

// After an NCCL error, torch's heartbeat monitor counts down to killing the process. We raise that
// error as one that the job may survive, so this stops the kill. The backend is leaked because its
// destructor would wait for the countdown.
void NcclLane::outliveCountdown(const c10::intrusive_ptr<c10d::Backend>& alive) {
  const Recorder::ProcessState processState = recorder->processState();
  if (!processState.settings.raises) {
    return;
  }
  if (!isLeaked_.exchange(true)) {
    backend_->surviveOthersAbort();
    new c10::intrusive_ptr(alive);
  }
  // Torch's Flight Recorder dump is needless if a verdict has just written one, and it crashes a
  // Python that is shutting down.
  if (recorder->hasJustNotedFault() || processState.life != Life::Running) {
    backend_->cancelDump();
  }
}

void NcclLane::checkBackend() {
  if (const auto alive = lockBackend()) {
    checkCount();
    if (backend_->isCountingDown() && !hasGpuFailed()) {
      outliveCountdown(alive);
    }
  }
  checkGpu();
}

bool NcclLane::mayBeAPeersFault(const std::exception_ptr& /*error*/) const {
  return checkGpu();
}

} // namespace watchdog
