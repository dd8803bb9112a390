#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "core/model/report.h"

namespace watchdog {

// A verdict as one rank holds it, for any thread.
class Incident {
 public:
  explicit Incident(Verdict given) : verdict(std::move(given)) {}

  // `site` is 0 when the error travelled through a future.
  void noteRaise(SiteId site) {
    const std::lock_guard lock(mutex_);
    raised = true;
    const Millis now = steadyMillis();
    Raises& raises = bySite_.try_emplace(site, Raises{.first = now}).first->second;
    retried = retried || (++raises.count >= kRetries && now - raises.first >= kRetryTime);
  }

  const Verdict verdict;
  // Until every rank has been told and has run its rescue, calls wait instead of raising.
  std::atomic<bool> released{false};
  std::atomic<bool> raised{false};
  // One line has kept catching the error and calling again.
  std::atomic<bool> retried{false};

 private:
  static constexpr int kRetries = 3;
  static constexpr Millis kRetryTime = 5000;
  struct Raises {
    Millis first = 0;
    int count = 0;
  };

  std::mutex mutex_; // a leaf: any thread may raise
  std::map<SiteId, Raises> bySite_;
};

} // namespace watchdog
