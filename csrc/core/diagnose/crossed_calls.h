#pragma once

#include <optional>
#include <vector>

#include "core/model/snapshot.h"

namespace watchdog {

// One rank's calls on a lane, with their sites.
struct CallsOfRank {
  Rank rank = kNoRank;
  Snapshot snapshot;
};

// Calls of two ranks that fit each other, and so have completed, but do not belong together.
struct CrossedCalls {
  bool areForOtherModules = false; // or else they come in another order
  const Call* first = nullptr;
  const Call* second = nullptr;
};

// Compares the first two ranks. The others only show whether ranks take turns on purpose.
std::optional<CrossedCalls> findCrossedCalls(const std::vector<CallsOfRank>& ranks, LaneId lane);

} // namespace watchdog
