#include "nccl/torch_watchdog.h"

namespace watchdog {

TorchWatchdog::TorchWatchdog(const c10d::ProcessGroupNCCL& backend)
    : handling_(backend.asyncErrorHandling_),
      dumpTime_(backend.heartbeatMonitor_->waitTimeoutDumpInMilSec_) {}

Millis TorchWatchdog::timeout(const c10d::ProcessGroupNCCL& backend) const {
  const bool givesUp = handling_ != c10d::NoHandling || backend.blockingWait_;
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
    backend.asyncErrorHandling_ = handling_;
    backend.heartbeatMonitor_->waitTimeoutDumpInMilSec_ = dumpTime_;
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
