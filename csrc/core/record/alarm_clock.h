#pragma once

#include <atomic>

#include "core/base/os.h"
#include "core/base/time.h"

namespace watchdog {

// Wakes the monitor when the latest call has lasted a while, so that it need not poll. Setting the
// timer costs as much as all else that we add to a collective, so calls that are close share one
// setting. The timer is stopped only in a job that pauses between calls: in any other, the next
// call postpones it in time. Any thread may use the clock. A race can only wake the monitor
// needlessly, or leave the call to the monitor's next regular turn.
class AlarmClock {
 public:
  // Sets the timer for a call that has begun. `call` is its id.
  void onBegin(uint64_t call, Micros now) {
    latestCall_.store(call, kRelaxed);
    const int64_t sinceSet = 1000 * (now - setAt_.load(kRelaxed));
    if (sinceSet >= kAlarmReuseNanos || !isSet_.load(kRelaxed)) [[unlikely]] {
      const bool hasPaused = sinceSet >= kDelayNanos;
      stopsLeft_.store(hasPaused ? kStopsPerPause : stopsLeft_.load(kRelaxed) - 1, kRelaxed);
      setAt_.store(now, kRelaxed);
      change(kDelayNanos);
    }
  }
  void onEnd(uint64_t call) {
    if (stopsLeft_.load(kRelaxed) > 0 && call == latestCall_.load(kRelaxed) &&
        isSet_.load(kRelaxed)) [[unlikely]] {
      change(0);
    }
  }
  // Returns how often the timer has been set or stopped.
  uint64_t changes() const {
    return changes_.load(kRelaxed);
  }

  const std::unique_ptr<Timer> timer = os().makeTimer();

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  static constexpr int64_t kDelayNanos = kAlarmAfter * kNanosPerMilli;
  // After a pause between calls, this many timer settings are cancelled when their call ends. That
  // many cancellations cost about as much as one needless wake-up of the monitor.
  static constexpr int64_t kStopsPerPause = 64;

  void change(int64_t delayNanos) {
    isSet_.store(delayNanos != 0, kRelaxed);
    changes_.fetch_add(1, kRelaxed);
    timer->set(delayNanos);
  }

  std::atomic<uint64_t> latestCall_{0};
  std::atomic<Micros> setAt_{0};
  std::atomic<int64_t> stopsLeft_{0};
  std::atomic<bool> isSet_{false};
  std::atomic<uint64_t> changes_{0};
};

} // namespace watchdog
