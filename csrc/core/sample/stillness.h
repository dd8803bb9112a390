#pragma once

#include "core/host/host.h"
#include "core/sample/sampler.h"

namespace watchdog {

// Notices that this process stands still outside any wait that is timed, and puts that into its
// heartbeats. It stands still if it makes no step or call, its stacks stay the same, it moves no
// data to or from files, and the children that it waits for use no CPU time.
class Stillness {
 public:
  Stillness(Recorder& recorder, const Sampler& sampler, Host& host)
      : recorder_(recorder), sampler_(sampler), host_(host) {}

  // Call this after each sample. `isOccupied` means that the watchdog is at work, as on a verdict.
  // The job may then be waiting for it, so that time does not count as standing still.
  void tick(bool isOccupied, Millis now);

  // A Glance is a cheap look at the process, which needs no GIL.
  struct Glance {
    uint64_t stacks = 0;
    uint64_t bytesRead = 0;
    uint64_t bytesWritten = 0;
    Millis cpuOfChildren = 0;
    bool isExiting = false;
  };

 private:
  bool isRegular() const;
  Millis patience() const;
  void look(Millis now);
  void judge(bool pollsInVain, Millis now);
  void restart(Millis now);

  Recorder& recorder_;
  const Sampler& sampler_;
  Host& host_;
  uint64_t work_ = 0;
  uint64_t iterations_ = 0;
  uint64_t vainPolls_ = 0;
  Millis workedAt_ = 0;
  Millis lookedAt_ = 0;
  Millis stillSince_ = 0;
  // The process has stood still at most this long since its last step or call.
  Millis longestStill_ = 0;
  Millis usualStill_ = 0; // The process has stood still this long before, and then gone on.
  Glance last_;
  std::vector<int> children_;
  bool isJudged_ = false;
};

} // namespace watchdog
