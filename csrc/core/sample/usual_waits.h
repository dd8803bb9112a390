#pragma once

#include <algorithm>

#include "core/base/time.h"

namespace watchdog {

// The ranks of a large job wait for each other all day, and cannot tell the coordinator of every
// wait. This class picks out a wait that is much longer than the rank's recent ones.
class UsualWaits {
 public:
  // Call this at each sample, with the age of the rank's oldest wait, or 0 if it has none. Returns
  // true once for each wait that grows much longer than the recent ones.
  bool becomesUnusual(Millis oldest, Millis now) {
    if (oldest < current_) { // The previous wait has ended.
      usual_ = std::max(current_, usualAt(now));
      usualSince_ = usual_ == current_ ? now : now - ((now - usualSince_) % kUsualWaitHalfLife);
      isTold_ = false;
    }
    current_ = oldest;
    const bool isNews = !isTold_ && oldest >= std::max(kShortestUnusualWait, usualAt(now) * 3 / 2);
    isTold_ = isTold_ || isNews;
    return isNews;
  }

 private:
  Millis usualAt(Millis now) const {
    return usual_ / (Millis{1} << std::min<Millis>((now - usualSince_) / kUsualWaitHalfLife, 32));
  }

  Millis current_ = 0;
  Millis usual_ = 0;
  Millis usualSince_ = 0;
  bool isTold_ = false;
};

} // namespace watchdog
