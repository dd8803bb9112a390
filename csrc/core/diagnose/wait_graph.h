#pragma once

#include <unordered_map>
#include <vector>

#include "core/diagnose/finding.h"

namespace watchdog {

struct Waiter {
  Rank rank = kNoRank;
  const Wait* wait = nullptr;
  size_t meeting = 0;
};

// A Meeting holds the ranks' waits for one collective, one send and its receive, or one new group.
struct Meeting {
  std::vector<Waiter> waiters; // The waiters are sorted by rank.
  const LaneState* lane = nullptr; // This is the process group's state on the first waiting rank.
  std::vector<Rank> missing; // These members have not made their call.
  std::vector<Rank> unknown;
  std::vector<Rank> absent; // These members made their call, but are no longer heard from.
  std::vector<size_t> behind; // The meetings with these indexes must end before this one can.
  std::optional<size_t> previous; // This earlier collective of the group is still unfinished.
  bool exact = true; // The members number their calls alike, so `missing` is certain.
  bool partial = false; // The call may end on some ranks while others are still missing.
  bool firm = true; // The call is known not to end until the missing ranks arrive.

  const Wait& wait() const {
    return *waiters.front().wait;
  }
  // has() and lacks() are both false while there is no backend, as in init_process_group.
  bool has(Trait trait) const {
    return lane != nullptr && lane->has(trait);
  }
  bool lacks(Trait trait) const {
    return lane != nullptr && !lane->has(trait);
  }
  const RankSet& members() const {
    return lane != nullptr ? lane->members : wait().members;
  }
  bool isFromAnyRank() const {
    return wait().kind == WaitKind::Transfer && wait().call.signature.peer == kNoRank;
  }
  // Says whether every member has made the call, and no earlier call holds it up.
  bool isUnderWay() const {
    return missing.empty() && unknown.empty() && behind.empty() && !previous;
  }
  bool hasError() const;
  Millis age() const; // Returns the age of the oldest wait.
};

// Returns how long ago bytes last moved for any rank in the call, or kNever if that is unknown.
Millis quietTimeOf(const Job& job, const Meeting& meeting);

// Returns whether the wait is that of an asynchronous checkpoint. Its peers are background threads
// too, which go on whatever has become of their ranks' main threads.
bool isOfBackgroundSave(const Member& member, const Wait& wait);

class WaitGraph {
 public:
  explicit WaitGraph(const Job& diagnosed);

  bool isComparable(LaneId lane) const {
    return comparable_.contains(lane);
  }

  // Returns the indexes of the meetings in `from`, and of all that wait for those or for `ranks`,
  // directly or through other ranks.
  std::vector<size_t> upstream(std::vector<Rank> ranks, std::vector<size_t> from) const;

  // Adds to the finding the ranks that wait in the meetings with these indexes.
  void involve(const std::vector<size_t>& indexes, Finding& finding) const;

  const Job& job;
  std::vector<Meeting> meetings;
  std::vector<std::vector<Waiter>> waitsOf; // The index is the rank.

 private:
  void gather(Rank rank, const Wait& wait);
  std::unordered_map<size_t, std::vector<Rank>> sendersOfCrowdedReceives() const;
  void findMissing(Meeting& meeting, const std::vector<Rank>* senders) const;
  void dropEnded();
  void link();

  std::unordered_set<LaneId> comparable_;
  bool doubtsNumbers_;
  std::unordered_map<uint64_t, size_t> byKey_;
  // For each rank, this lists the calls that other ranks wait in and it has not made.
  std::vector<std::vector<size_t>> neededBy_;
  // For each call, this lists the calls that are queued behind it.
  std::vector<std::vector<size_t>> followers_;
};

} // namespace watchdog
