#include "nccl/torch_watchdog.h"

#include <map>

namespace watchdog {

// Remembered, because after disable() and enable() the backend may still be silenced.
TorchWatchdog::Settings TorchWatchdog::originalOf(const c10d::ProcessGroupNCCL& backend) {
  static auto* const known = new std::map<size_t, Settings>; // guarded by the lock of Groups
  const Settings present{
      backend.asyncErrorHandling_, backend.heartbeatMonitor_->waitTimeoutDumpInMilSec_,
      backend.heartbeatMonitor_->watchdogHeartbeatMonitorEnabled_};
  return known->try_emplace(backend.local_id_, present).first->second;
}

TorchWatchdog::TorchWatchdog(const c10d::ProcessGroupNCCL& backend)
    : original_(originalOf(backend)) {}

Millis TorchWatchdog::timeout(const c10d::ProcessGroupNCCL& backend) const {
  const bool givesUp = original_.handling != c10d::NoHandling || backend.blockingWait_;
  return givesUp ? (backend.options_->timeout + backend.ephemeralTimeoutActive_).count() : kNever;
}

void TorchWatchdog::silence(c10d::ProcessGroupNCCL& backend) {
  const std::lock_guard lock(mutex_);
  backend.asyncErrorHandling_ = c10d::NoHandling;
  // After an error, torch sleeps four times this long with a lock that every call needs.
  backend.heartbeatMonitor_->waitTimeoutDumpInMilSec_ = 1;
}

void TorchWatchdog::restore(c10d::ProcessGroupNCCL& backend) {
  const std::lock_guard lock(mutex_);
  if (!forGood_) {
    backend.asyncErrorHandling_ = original_.handling;
    backend.heartbeatMonitor_->waitTimeoutDumpInMilSec_ = original_.dumpTime;
    if (!c10d::ProcessGroupNCCL::shouldDump_) {
      backend.heartbeatMonitor_->watchdogHeartbeatMonitorEnabled_ = original_.monitors;
    }
  }
}

void TorchWatchdog::silenceForGood(c10d::ProcessGroupNCCL& backend) {
  {
    const std::lock_guard lock(mutex_);
    forGood_ = true;
  }
  silence(backend);
  backend.heartbeatMonitor_->watchdogHeartbeatMonitorEnabled_ = false;
}

void TorchWatchdog::surviveDumpSignal(c10d::ProcessGroupNCCL& backend) {
  if (backend.local_id_ == 0) {
    backend.heartbeatMonitor_->watchdogHeartbeatMonitorEnabled_ = false;
  }
}

std::optional<Millis> TorchWatchdog::visitCalls(c10d::ProcessGroupNCCL& backend, bool renew) {
  using std::chrono::milliseconds;
  constexpr milliseconds kLease{5000};
  const std::unique_lock lock(backend.workMetaListMutex_, std::try_to_lock);
  if (!lock || backend.workMetaList_.empty()) {
    return std::nullopt;
  }
  const auto now = std::chrono::steady_clock::now();
  const auto ageOf = [&](const auto& work) {
    return std::chrono::duration_cast<milliseconds>(now - work.workStartTime_);
  };
  for (auto& work : backend.workMetaList_) {
    work.opTimeout_ = renew ? std::max(work.opTimeout_, ageOf(work) + kLease) : work.opTimeout_;
  }
  return ageOf(backend.workMetaList_.front()).count();
}

} // namespace watchdog
