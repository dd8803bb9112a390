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
  // How long one wait has lasted while the monitor gave no sign of life.
  struct Clock {
    uint64_t wait = 0; // changes whenever the wait does; 0 for none
    Millis since = 0;
    Millis advance(uint64_t current, Millis now);
  };
  struct Covered {
    std::weak_ptr<GlooLane> lane;
    Millis monitorSeenAt = 0;
    Clock collective;
    Clock transfer;
  };
  // Returns false once the lane needs it no more.
  static bool check(Covered& covered, Millis now);
  void run();

  std::mutex mutex_; // a leaf, for all below
  std::vector<Covered> arrivals_;
  bool running_ = false;
};

} // namespace watchdog
