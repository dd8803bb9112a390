#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "core/model/call.h"
#include "core/record/ticket.h"

namespace watchdog {

// A call's progress, as bits that are only ever set.
enum Mark : uint16_t {
  kEntered = 1U << 0U, // the backend has taken it
  kStarted = 1U << 1U, // the device has reached it
  kAwaited = 1U << 2U, // a future or a stream waits for it
  kDone = 1U << 3U,
  kVoid = 1U << 4U, // the backend refused it, so it met nothing
  kReplayed = 1U << 5U,
  kConnecting = 1U << 6U, // the first call of a communicator, which sets it up
  kOnSideStream = 1U << 7U, // the stream that waits for it is not the default one
  kOnOtherGpu = 1U << 8U, // not on that of the group's communicator
  kTimedOnlyInWait = 1U << 9U, // torch has no deadline for it until the next mark
  kWaitedForOnHost = 1U << 10U,
};

// One call, as its thread wrote it down. It has no pointers, so a reader can copy it at any time.
struct Record {
  uint64_t slot = 0;
  uint64_t seq = 0;
  Signature signature;
  uint64_t balance = 0;
  Ticket behind;
  SiteId site = 0;
  uint16_t thread = 0;
  uint16_t marks = 0;
  uint64_t subject = 0; // a SubjectId, widened so that no byte is padding

  bool has(uint16_t mark) const {
    return (marks & mark) != 0;
  }
  bool isPending() const {
    return !has(kDone | kVoid);
  }
  Call call() const;
};

// The latest collectives of one lane. One thread at a time appends; any thread marks and reads,
// and a reader never holds up a writer. A call that is still pending when its place is needed moves
// to a backlog, under a lock.
class Ring {
 public:
  static constexpr uint64_t kCapacity = 4096;

  // Past this, the newer calls are forgotten. The oldest are those that a report names.
  static constexpr size_t kMostBacklog = size_t{1} << 18U;

  // A lane that does not hear of every call's end must keep none.
  explicit Ring(bool keepsBacklog = true);
  ~Ring();
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  // Returns the record's index, counted from 1.
  uint64_t append(const Record& record);
  void mark(uint64_t index, uint16_t marks);
  // Nothing if it has been overwritten.
  std::optional<Record> read(uint64_t index) const;

  // The index of the first pending call from `from` on; 0 if there is none.
  uint64_t nextPending(uint64_t from) const;
  bool hasBacklog() const;
  // The indexes of its calls in these slots.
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
    uint64_t stamp; // the index above 16 bits of marks
    std::array<uint64_t, kWords> words;
  };

  std::optional<Record> readInPlace(uint64_t index) const;
  void moveToBacklog(Entry& entry);

  Entry* entries_; // mapped, so that only the pages in use take memory
  std::atomic<uint64_t> newest_{0};
  const bool keepsBacklog_;
  std::atomic<bool> hasHadBacklog_{false};
  mutable std::mutex backlogMutex_; // a leaf
  std::map<uint64_t, Record> backlog_; // by index
};

} // namespace watchdog
