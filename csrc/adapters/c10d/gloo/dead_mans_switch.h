#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "adapters/c10d/gloo/gloo_lane.h"

namespace watchdog {

// Gloo's own timeout is moved out of the way, so a monitor that has died or is blocked would leave
// a wait to last for ever. This thread then ends it, once the time that was last granted has passed
// again. It prints nothing, and takes no lock that the monitor does.
class DeadMansSwitch {
 public:
  // On any thread.
  static void cover(const std::shared_ptr<GlooLane>& lane);

 private:
  struct Covered {
    std::weak_ptr<GlooLane> lane;
    Millis monitorSeenAt = 0;
    uint64_t oldestWait = 0;
    Millis since = 0; // both have been as they are
  };
  // Returns false once the lane needs it no more.
  static bool check(Covered& covered, Millis now);
  void run();

  std::mutex mutex_; // a leaf, for all below
  std::vector<Covered> arrivals_;
  bool running_ = false;
};

} // namespace watchdog
