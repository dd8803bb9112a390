#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "core/base/time.h"
#include "core/model/call.h"
#include "core/record/ticket.h"

namespace watchdog {

// These bits describe a call's progress, and are only ever set.
enum Mark : uint16_t {
  kEntered = 1U << 0U, // The backend has accepted the call.
  kStarted = 1U << 1U, // The GPU has reached the call.
  kAwaited = 1U << 2U, // A future or a CUDA stream waits for the call.
  kDone = 1U << 3U,
  kVoid = 1U << 4U, // The backend refused the call, so no other rank has to match it.
  kReplayed = 1U << 5U,
  kConnecting = 1U << 6U, // This first call of a communicator also sets it up.
  kOnOtherGpu = 1U << 7U, // The call is not on the GPU of the group's communicator.
  kTimedOnlyInWait = 1U << 8U, // Torch times this call only once a thread blocks in its wait().
  kWaitedForOnHost = 1U << 9U,
  kRunsByRank = 1U << 10U, // The backend runs the call as one broadcast or reduce for each rank.
  kAsync = 1U << 11U, // On a CPU, the call has returned to a caller that may wait for it later.
  kHolds = 1U << 12U, // A thread or a future has begun to wait for the call, or its stream has.
};

// Describes one call. It has no pointers, so a reader can copy it at any time.
struct Record {
  uint64_t slot = 0;
  uint64_t seq = 0;
  Signature signature;
  uint64_t balance = 0;
  Ticket behind;
  SiteId site = 0;
  uint16_t thread = 0;
  uint16_t marks = 0;
  uint64_t subject = 0; // This is a SubjectId, widened so that the struct has no padding.
  Micros issuedAt = 0;
  // If the call may overlap computation on its GPU, this is Journal::phase() at its start, else 0.
  uint64_t phase = 0;

  bool has(uint16_t mark) const {
    return (marks & mark) != 0;
  }
  bool isPending() const {
    return !has(kDone | kVoid);
  }
  Call call() const;
};

// A call starts to keep its rank waiting when it gets either of these marks.
constexpr uint16_t kBeginningMarks = kStarted | kHolds;

// A TimedRecord adds the steady times at which a call began and ended. Each is 0 until then.
struct TimedRecord {
  Record record;
  int64_t tag = 0;
  Micros beganAt = 0;
  Micros endedAt = 0;
};

// Stores the latest collectives of one group. One thread at a time appends, any thread marks and
// reads, and a reader never holds up a writer. A call that is still pending when its place is
// needed moves to a backlog, under a lock.
class Ring {
 public:
  static constexpr uint64_t kCapacity = 4096;

  // Past this size the backlog drops newer calls, because a report names the oldest.
  static constexpr size_t kMostBacklog = size_t{1} << 18U;

  // `keepsBacklog` must be false if some calls' ends go unseen, or the backlog only grows.
  explicit Ring(bool keepsBacklog = true);
  ~Ring();
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  // Returns the record's index, counted from 1.
  uint64_t append(const Record& record);
  // Sets Mark bits on a call, and stores `now` as its start or end if the marks begin or end it.
  void mark(uint64_t index, uint16_t marks, Micros now = 0);
  // Returns a copy of the call's record, or nothing if newer calls have overwritten it.
  std::optional<Record> read(uint64_t index) const;
  std::optional<TimedRecord> readTimed(uint64_t index) const;
  bool isPending(uint64_t index) const;

  // Returns the index of the first pending call from `from` on, or 0 if there is none.
  uint64_t nextPending(uint64_t from) const;
  bool hasBacklog() const;
  std::vector<uint64_t> backlogIn(uint64_t firstSlot, uint64_t lastSlot) const;

  uint64_t newest() const {
    return newest_.load(std::memory_order_acquire);
  }
  uint64_t oldest() const {
    const uint64_t last = newest();
    return last < kCapacity ? 1 : last - kCapacity + 1;
  }

 private:
  static constexpr size_t kWords = sizeof(Record) / sizeof(uint64_t);
  struct Entry {
    uint64_t stamp; // The low 16 bits hold the marks, and the rest the record's index.
    std::array<uint64_t, kWords> words;
    Micros beganAt;
    Micros endedAt;
  };

  std::optional<Record> readInPlace(uint64_t index) const;
  [[gnu::noinline]] void moveToBacklog(Entry& entry);
  [[gnu::noinline]] void markInBacklog(uint64_t index, uint16_t marks);

  Entry* entries_; // The entries are mapped, so that only the pages in use take memory.
  std::atomic<uint64_t> newest_{0};
  const bool keepsBacklog_;
  std::atomic<bool> hasHadBacklog_{false};
  mutable std::mutex backlogMutex_;
  std::map<uint64_t, Record> backlog_; // The key is the record's index.
};

} // namespace watchdog
