#pragma once

#include "core/coordinator/roster.h"

namespace watchdog {

// Holds back a rank that is about to leave until fresh snapshots show no mismatch. Unlike a fence,
// this does not wait for slower peers. Their calls are later compared with the final snapshot of
// the rank that left.
class LastCalls {
 public:
  explicit LastCalls(Roster& roster) : roster_(roster) {}

  void onStatus(Rank rank, const Status& status, Millis now);
  void addTo(Inquiry& inquiry);
  // Lets go the ranks that asked before the last inquiry began, unless the calls `mayDiffer`.
  void settle(bool mayDiffer, Millis now);

  bool isEmpty() const {
    return leavers_.empty();
  }
  bool needsInquiry(Millis now) const {
    return !isEmpty() && checks_.isDue(now);
  }

 private:
  struct Leaver {
    Millis since = 0;
    bool isAskedFor = false; // An inquiry has begun since the rank asked to leave.
  };

  bool isAnyCallUnlisted() const;

  Roster& roster_;
  std::map<Rank, Leaver> leavers_;
  // The open inquiry fetches each of these groups' calls up to the given position.
  std::set<std::pair<LaneId, uint64_t>> lastSlots_;
  Backoff checks_;
};

} // namespace watchdog
