#pragma once

#include <cstdint>
#include <ctime>

#include "core/base/timing.h"

namespace watchdog {

inline bool isDuration(Millis time) {
  return time >= 0 && time <= kNever;
}

inline int64_t nanosBy(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return (now.tv_sec * 1'000'000'000) + now.tv_nsec;
}

// Reads the monotonic clock of os(), which a test may have replaced.
Millis steadyMillis();
Micros steadyMicros();

// Reads the real monotonic clock, skipping the virtual call through which tests fake the time.
inline Millis kernelMillis() {
  return nanosBy(CLOCK_MONOTONIC) / kNanosPerMilli;
}

// Counts only the time for which the process ran. A gap between two readings that is far longer
// than any planned sleep means that the process was suspended, which no timeout may count.
class AwakeClock {
 public:
  Millis advance(Millis steady) {
    if (last_ >= 0 && steady - last_ > kLongestStep) {
      stopped_ += steady - last_;
      resumedAt_ = ++awake_;
    } else if (last_ >= 0) {
      awake_ += steady - last_;
    }
    last_ = steady;
    return awake_;
  }
  // Returns the total time for which the process was suspended.
  Millis stopped() const {
    return stopped_;
  }
  Millis awakeFor() const {
    return stopped_ > 0 ? awake_ - resumedAt_ : kNever;
  }

 private:
  Millis last_ = -1;
  Millis awake_ = 0;
  Millis stopped_ = 0;
  Millis resumedAt_ = 0;
};

} // namespace watchdog
