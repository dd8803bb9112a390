#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/host/host.h"
#include "core/sample/sampler.h"

namespace watchdog {

// Recognises a rank that a verdict could not get moving: the error never reached it, it swallowed
// the error and went back to the same place, or it cannot finish exiting. A rank that is handling
// the error is left alone.
class LastResort {
 public:
  // Construct this when the hang is diagnosed, so that it notes what the rank was waiting in.
  LastResort(
      std::shared_ptr<Recorder> recorder,
      const Sampler& sampler,
      Host& host,
      std::shared_ptr<Incident> incident);

  // Returns why the process must exit, or an empty string while the rank may still move. `spent`
  // counts from when the error became due, and `interruptedAt` is where a signal raised it.
  std::string reasonToExit(
      Millis spent, const Lanes& failed, SiteId interruptedAt, bool backendsReleased);
  // Forgets what has been seen of the rank. Call this whenever `spent` starts again from 0.
  void restart() {
    seen_ = {};
  }

 private:
  struct Seen {
    Millis nextLook = 0;
    uint64_t stack = 0;
    int deviceWaits = 0;
    Millis dyingSince = kNever;
    Millis unfreedSince = kNever;
  };

  bool isStillInItsRegions() const;
  bool isAsUnderTorch() const;
  std::string ifUnreached(Millis spent, const Lanes& failed);
  std::string ifSwallowed(Millis spent, SiteId interruptedAt, bool backendsReleased);
  std::string ifLingering(Millis spent);

  std::shared_ptr<Recorder> recorder_;
  const Sampler& sampler_;
  Host& host_;
  std::shared_ptr<Incident> incident_;
  std::vector<WaitId> regions_;
  // The rank exits if it has still not raised this long after the error became due.
  Millis giveUpAt_;
  Seen seen_;
};

} // namespace watchdog
