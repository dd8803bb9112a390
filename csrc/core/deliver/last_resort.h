#pragma once

#include <memory>
#include <vector>

#include "core/host/host.h"
#include "core/sample/sampler.h"

namespace watchdog {

// Ends a rank that a verdict could not get moving: the error never reached it, it swallowed the
// error and went back to the same place, or it cannot finish dying. One that is handling the
// error, or has carried on with its work, is left alone.
class LastResort {
 public:
  // Made when the verdict arrives, to note what the rank was in.
  LastResort(
      std::shared_ptr<Recorder> recorder,
      const Sampler& sampler,
      Host& host,
      std::shared_ptr<Incident> incident);

  // `spent` counts from the arming of the exception; `interruptedAt` is where a signal raised it.
  void check(Millis spent, SiteId interruptedAt, bool backendsReleased);
  // Nothing of ours frees a waiter on a polled lane. The backend gets a moment to raise by itself.
  void checkUnfreed(const Lanes& failed, Millis now);

 private:
  bool isStillInItsRegions() const;
  void checkSwallowed(Millis spent, SiteId interruptedAt, bool backendsReleased);
  void checkLingering(Millis spent);

  std::shared_ptr<Recorder> recorder_;
  const Sampler& sampler_;
  Host& host_;
  std::shared_ptr<Incident> incident_;
  std::vector<WaitId> regions_;
  bool inSetUp_ = false;
  std::optional<uint64_t> progress_;
  Millis nextLook_ = 0;
  uint64_t lastStack_ = 0;
  int deviceWaits_ = 0;
  Millis dyingSince_ = kNever;
  Millis unfreedSince_ = kNever;
};

} // namespace watchdog
