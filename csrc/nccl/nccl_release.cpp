// The half of NcclLane that runs on the watchdog's threads.
#include "base/errand.h"
#include "intercept/errors.h"
#include "nccl/nccl_lane.h"

namespace watchdog {
namespace {

constexpr Millis kMonitorIsLostAfter = 10'000;
constexpr Millis kUnseenCallIsLateAfter = 500;
constexpr Millis kAbortTime = 3000;

} // namespace

c10::intrusive_ptr<c10d::ProcessGroupNCCL> NcclLane::lockNccl() const {
  return c10::static_intrusive_pointer_cast<c10d::ProcessGroupNCCL>(lockBackend());
}

void NcclLane::release() {
  const auto backend = lockNccl();
  if (aborting_.exchange(true)) {
    return;
  }
  if (backend) {
    torchWatchdog_.silenceForGood(*backend);
    for (const auto& lane : recorder->lanes()) {
      auto* other = dynamic_cast<NcclLane*>(lane.get());
      if (const auto its = other != nullptr ? other->lockNccl() : nullptr) {
        TorchWatchdog::surviveDumpSignal(*its);
      }
    }
    try {
      succeeded(device_ >= 0 ? cudaSetDevice(device_) : cudaSuccess);
      backend->abort();
    } catch (const std::exception&) {
      return; // it timed out; the last resort deals with whoever is still blocked
    }
  }
  aborted_ = true;
}

void NcclLane::retire() {
  if (!hasFailed()) {
    standDown();
    return;
  }
  // This rank may be leaving before the others have all been told.
  startErrand("watchdog-abort", [lane = self()] { lane->release(); });
  pollUntil(kAbortTime, [&] { return aborted_.load(); });
}

void NcclLane::standDown() {
  if (const auto backend = lockNccl(); backend && !hasFailed()) {
    torchWatchdog_.restore(*backend);
  }
}

Ticket NcclLane::oldestPending() const {
  Ticket oldest;
  // Calls end in order, near enough, so the search stops at the first that has.
  for (uint64_t index = ring.newest(); isPending(Ticket::of(info.number, false, index)); --index) {
    oldest = Ticket::of(info.number, false, index);
  }
  const auto open =
      oldest || !transfers.isUsed() ? std::vector<Transfers::Open>{} : transfers.open(1);
  return open.empty() ? oldest : Ticket::of(info.number, true, open.front().index);
}

bool NcclLane::hasReached(uint64_t seq) const {
  for (uint64_t index = ring.newest(); index >= ring.oldest(); --index) {
    const auto record = ring.read(index);
    if (record && record->isPending() &&
        (record->seq < seq || (record->seq == seq && !record->has(kStarted)))) {
      return false;
    }
  }
  return true;
}

void NcclLane::reportAsyncError(c10d::ProcessGroupNCCL& backend, Ticket ticket) {
  std::unique_lock lock(backend.mutex_, std::try_to_lock);
  auto communicators = lock ? backend.devNCCLCommMap_ : decltype(backend.devNCCLCommMap_){};
  lock = {};
  for (auto& [key, communicator] : communicators) {
    // Its lock keeps it from being destroyed. One that the job itself has ended is no news to it.
    const std::unique_lock alive(communicator->mutex_, std::try_to_lock);
    const auto error = !alive || communicator->aborted_
                           ? nullptr
                           : c10d::ProcessGroupNCCL::checkForNCCLErrorsInternal(communicator);
    if (error) {
      setError(ticket, textOf(error));
    }
  }
}

bool NcclLane::tend() {
  const auto backend = lockNccl();
  const Ticket oldest = oldestPending();
  if (!backend || !recorder->active || aborted_ || (closed && !oldest)) {
    standDown(); // our last turn may have come after somebody else's standDown()
    const std::lock_guard lock(callersMutex_);
    block_.clear(); // a block that an exception left open owns this lane
    return false;
  }
  const bool keeps =
      keepsDeadline() && steadyMillis() - recorder->monitorSeenAt < kMonitorIsLostAfter;
  const auto torchsOldest = TorchWatchdog::visitCalls(*backend, hasFailed() || (keeps && oldest));
  // A call made straight on the backend is one that only torch watches.
  const bool unseenIsLate = !oldest && torchsOldest.value_or(0) > kUnseenCallIsLateAfter;
  hasFailed() || (keeps && !unseenIsLate) ? torchWatchdog_.silence(*backend)
                                          : torchWatchdog_.restore(*backend);
  if (oldest && torchsOldest) {
    mark({oldest, 1}, kEntered); // a barrier does not return when its set-up is over
  }
  if (oldest && !hasFailed()) {
    reportAsyncError(*backend, oldest);
  }
  return true;
}

} // namespace watchdog
