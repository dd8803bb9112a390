#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "core/model/snapshot.h"
#include "core/record/ticket.h"

namespace watchdog {

// A stretch of a thread's time that is not a call: a section, a DataLoader fetch, a wait in
// the store, group set-up.
struct Region {
  WaitId id = 0;
  WaitKind kind = WaitKind::Section;
  SiteId site = 0;
  Millis limit = kNever; // a section's, or torch's for set-up
  WorldId world = kDefaultWorld; // unless its lane says
  LaneId lane = 0;
  uint64_t slot = 0;
  std::string name;
  std::string note;
  std::string error;
  RankSet members;
  bool splits = false;
};

// What one thread of the job is doing. Only that thread writes it.
struct ThreadRecord {
  uint16_t id = 0;
  int tid = 0;
  uint64_t ident = 0; // pthread_t, which is also Python's name for it
  bool isAutograd = false; // works for whoever called backward()
  bool isRescuing = false; // runs the on_hang callback
  SubjectId subject = 0; // of the calls that it makes now
  std::atomic<bool> alive{true};
  std::atomic<bool> hasCalled{false};
  std::atomic<bool> waitIsTimed{false};
  std::atomic<uint64_t> blockedOn{0}; // a Ticket
  std::atomic<uint64_t> readsBehind{0}; // a Ticket: it reads a value from the stream of that call
  // Grows by one as a copy or a read begins to wait for a GPU, and again after. So it is odd in
  // one.
  std::atomic<uint64_t> gpuWaits{0};
  std::atomic<uint16_t> actsAs{0}; // the thread that an autograd thread is working for

  size_t regionsOf(WaitKind kind) const {
    const std::lock_guard lock(regionMutex);
    return std::count_if(
        regions.begin(), regions.end(), [&](auto& each) { return each.kind == kind; });
  }

  std::atomic<size_t> regionCount{0};
  mutable std::mutex regionMutex; // a leaf: the monitor reads the regions, and ends a fence's
  std::vector<Region> regions; // outermost first
};

// Publishes, for its lifetime, that a thread is blocked on a call.
class Blocked {
 public:
  Blocked(ThreadRecord& thread, Ticket ticket, bool timed)
      : thread_(thread), before_(thread.blockedOn.load(std::memory_order_relaxed)) {
    thread_.waitIsTimed.store(timed, std::memory_order_relaxed);
    thread_.blockedOn.store(ticket.bits, std::memory_order_release);
  }
  ~Blocked() {
    thread_.blockedOn.store(before_, std::memory_order_release);
  }
  Blocked(const Blocked&) = delete;
  Blocked& operator=(const Blocked&) = delete;

 private:
  ThreadRecord& thread_;
  uint64_t before_;
};

} // namespace watchdog
