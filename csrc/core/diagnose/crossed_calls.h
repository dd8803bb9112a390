#pragma once

#include <optional>
#include <vector>

#include "core/model/snapshot.h"

namespace watchdog {

struct CallsOfRank {
  Rank rank = kNoRank;
  Snapshot snapshot;
};

// These calls of two ranks have completed, as their sizes fit, but do not belong together.
struct CrossedCalls {
  bool areForOtherModules = false; // If this is false, the ranks made them in another order.
  const Call* first = nullptr;
  const Call* second = nullptr;
};

// Looks for completed calls of ranks[0] and ranks[1] that fit in size but do not belong together.
// Further ranks only tell whether ranks take turns on purpose. The result rests on source text, so
// it may draw a warning but never an error.
std::optional<CrossedCalls> findCrossedCalls(const std::vector<CallsOfRank>& ranks, LaneId lane);

} // namespace watchdog
