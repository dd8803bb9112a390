#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace watchdog {

// Sums the time for which a group has a call in flight, to find slowdowns. A race may lose a bit.
class WaitedTime {
 public:
  // Adds a call's time in flight to the sum. Time in which calls overlap counts once.
  void add(int64_t beganNanos, int64_t endedNanos) {
    const int64_t length = endedNanos - std::max(beganNanos, lastEnd_.load(kRelaxed));
    lastEnd_.store(endedNanos, kRelaxed);
    if (length > 0 && (length < kLongWaitNanos || recurs(length, endedNanos))) {
      total_.store(total_.load(kRelaxed) + length, kRelaxed);
    }
  }

  int64_t nanos() const {
    return total_.load(kRelaxed);
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  static constexpr int64_t kRareAfterLengths = 12;

  // Says whether long waits keep coming. A rare one, as for a checkpoint, is no slowdown.
  bool recurs(int64_t length, int64_t endedNanos) {
    const int64_t before = lastLongEnd_.exchange(endedNanos, kRelaxed);
    return before != 0 && (endedNanos - before) / kRareAfterLengths <= length;
  }

  std::atomic<int64_t> total_{0};
  std::atomic<int64_t> lastEnd_{0};
  std::atomic<int64_t> lastLongEnd_{0};
};

} // namespace watchdog
