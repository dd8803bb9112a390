#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "core/model/job.h"

namespace watchdog {

// Measures each rank's share of time in calls, from the counters in its heartbeats.
class WaitMeter {
 public:
  void restart(const Job& job) {
    start_.clear();
    for (const Member& member : job.members) {
      start_.push_back({member.snapshot.awakeMicros, member.snapshot.waitedMicros});
    }
  }

  // Returns the share of its time that the rank has spent in calls since restart(). Returns nothing
  // if too little time has passed, or the rank is gone.
  std::optional<double> shareOf(const Job& job, Rank rank) const {
    const Snapshot& now = job[rank].snapshot;
    const Reading from = static_cast<size_t>(rank) < start_.size() ? start_[rank] : Reading{};
    if (!job[rank].isActive() || now.awakeMicros < from.awake + kShortestShareMicros ||
        now.waitedMicros < from.waited) {
      return std::nullopt;
    }
    const auto waited = static_cast<double>(now.waitedMicros - from.waited);
    return std::min(1.0, waited / static_cast<double>(now.awakeMicros - from.awake));
  }

 private:
  struct Reading {
    uint64_t awake = 0;
    uint64_t waited = 0;
  };

  std::vector<Reading> start_;
};

} // namespace watchdog
