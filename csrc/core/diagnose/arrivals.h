#pragma once

#include <unordered_map>
#include <vector>

#include "core/model/timeline.h"

namespace watchdog {

// Matches the calls of several ranks' timelines, to tell who arrived last at each.
class Arrivals {
 public:
  struct Arrival {
    Rank rank = kNoRank;
    Micros at = 0;
    const TimedCall* call = nullptr;
  };

  // The timelines must outlive this object.
  explicit Arrivals(const Timelines& timelines);

  // Returns the last arrival before the rank's call ended, or null if that was the rank's own.
  const Arrival* lastFor(Rank rank, const TimedCall& call) const;
  // Returns the call of `other` that matches this call of `rank`, or null.
  const TimedCall* counterpart(Rank rank, const TimedCall& call, Rank other) const;

 private:
  uint64_t keyOf(Rank rank, const TimedCall& call) const;

  const Timelines& timelines_;
  std::unordered_map<uint64_t, std::vector<Arrival>> byCall_; // Each list is in order of arrival.
  std::unordered_map<uint64_t, const TimedCall*> byCallAndRank_;
};

} // namespace watchdog
