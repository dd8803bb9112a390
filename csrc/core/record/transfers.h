#pragma once

#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>
#include <vector>

#include "core/model/snapshot.h"
#include "core/record/ring.h"

namespace watchdog {

// Records the sends and receives of one group, and its collectives if they are matched by name.
// These finish in any order and may stay open for the whole job, so they cannot live in a ring. The
// lock is held only to copy a few records.
class Transfers {
 public:
  struct Open {
    uint64_t index = 0;
    int64_t tag = 0;
    Record record;
  };

  // Numbers the record among those with the same direction, peer and tag, and returns its index.
  uint64_t begin(Record record, int64_t tag);
  [[gnu::noinline]] void mark(uint64_t index, uint16_t marks, Micros now = 0);
  void noteDropped(uint64_t index);
  // Numbers a receive from any rank, once its sender is known.
  void countReceive(uint64_t index, Rank sender);

  std::optional<Open> find(uint64_t index) const;
  std::vector<Open> open(size_t most) const;
  // Returns the last transfer for each recently used direction, peer and tag. A few earlier
  // transfers follow, so that a peer that is still in one of them can compare sizes.
  std::vector<TransferSequence> sequences(size_t most) const;
  // Returns a copy of the transfer's record, or nothing if newer ones have overwritten it.
  std::optional<TimedRecord> readTimed(uint64_t index) const;

  bool isUsed() const {
    return begun_.load(std::memory_order_relaxed) > 0;
  }
  uint64_t begun() const {
    return begun_.load(std::memory_order_relaxed);
  }
  // Returns whether we have seen every transfer, so that our numbers match the peer's.
  bool isExact() const;
  void loseCount();
  // Restarts the counts after Horovod's join, which stands in for calls that a member did not make.
  void restartCounts();

 private:
  // The table is bounded because a job may use a new tag for every message.
  static constexpr size_t kMostSequences = 2048;
  static constexpr size_t kMostRecent = 8;
  static constexpr size_t kMostTimed = 1024;
  using Key = std::tuple<Op, Rank, int64_t>;
  struct Counted {
    uint64_t index = 0;
    Record last;
    uint64_t droppedSlot = 0;
    SiteId droppedSite = 0;
  };

  void count(Record& record, int64_t tag, uint64_t index);
  bool isTimed(uint64_t index) const {
    return index != 0 && begun_ - index < timed_.size();
  }

  mutable std::mutex mutex_; // This guards the members below.
  std::map<uint64_t, Open> open_;
  std::map<Key, Counted> sequences_;
  std::array<Open, kMostRecent> recent_{}; // This is a circular buffer of the latest transfers.
  std::vector<TimedRecord> timed_; // This is a longer circular buffer, with the transfers' times.
  std::atomic<uint64_t> begun_{0};
  size_t fromAnyRank_ = 0;
  bool lostCount_ = false;
};

} // namespace watchdog
