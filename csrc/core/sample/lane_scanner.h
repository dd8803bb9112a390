#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "core/record/lane.h"
#include "core/record/sites.h"

namespace watchdog {

// Hashes and counts a group's calls on the monitor's thread, so the training thread need not.
class LaneScanner {
 public:
  LaneScanner(std::shared_ptr<Lane> scanned, const Sites& sites, uint64_t digestSpan);

  void scan();
  // Returns the ring index of the oldest unfinished collective, or 0.
  uint64_t oldestPending() const;

  uint64_t count() const {
    return lane->has(Trait::MatchesByName) ? lane->transfers.begun() : lane->issued();
  }

  void takeDigests(std::vector<Digest>& digests);
  size_t digestsReady() const {
    return ready_.size();
  }

  LaneState state() const;
  // Adds the calls with ring indexes first..last. A call that the backend has not accepted yet may
  // still be refused, so it is left out, unless its index equals the argument `entering`.
  void addCalls(
      uint64_t first, uint64_t last, uint64_t entering, std::map<uint64_t, Call>& bySlot) const;
  void addCalls(
      const Focus& focus, uint64_t entering, bool withSplits, std::map<uint64_t, Call>& bySlot);
  std::vector<SiteCount> siteCountsBefore(uint64_t slot) const;
  EarlierSizes sizesBefore(uint64_t slot) const;

  const std::shared_ptr<Lane> lane;
  // This is the latest count() that the monitor has seen, and when it first saw that.
  uint64_t seenSlot = 0;
  Millis seenAt = 0;

 private:
  static constexpr size_t kMostSites = 256;
  static constexpr size_t kMostReady = 4096;

  // These hashes of a stack are equal on every rank for the same lines of code.
  struct PlaceKeys {
    uint64_t whole = 0;
    uint64_t innermost = 0;
  };

  PlaceKeys placeKeysOf(SiteId site);
  void digest(const Record& record);

  const Sites& sites_;
  std::unordered_map<SiteId, PlaceKeys> placeKeys_;
  uint64_t span_;
  uint64_t scanned_ = 0;
  uint64_t pending_ = 1;
  bool met_ = false;
  Digest current_;
  Digest shorter_; // This is `current_` without its last call, to compare with a peer one behind.
  uint64_t reportedUpTo_ = 0;
  std::vector<Digest> ready_;
  bool countsExact_ = true;
  std::unordered_map<SiteId, SiteCount> counts_;
  // We keep the calls that the coordinator last asked for, as a fast job could overwrite them in
  // the ring before it asks again.
  std::map<uint64_t, Call> pinned_;
};

} // namespace watchdog
