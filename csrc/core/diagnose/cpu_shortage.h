#pragma once

#include "core/model/job.h"
#include "core/model/timeline.h"

namespace watchdog {

// Judges by the kernel's counters how far a lack of CPUs accounts for ranks being late.
class CpuShortage {
 public:
  CpuShortage(const Job& job, const Timelines& timelines);

  // Says whether the rank has no more work than the others, yet waits far longer for a CPU.
  bool singlesOut(Rank rank) const;
  // Says whether these ranks waited for a CPU long enough to explain the time `lost` by others.
  bool couldCost(const RankSet& ranks, double lost) const;
  // Says whether the late ranks used at least `factor` times the waiters' CPU time, and the extra
  // work explains at least half of the time that the waiters `lost`.
  bool computesLonger(
      const RankSet& late, const RankSet& waiters, double factor, double lost) const;

 private:
  double meanOf(const RankSet& ranks, Micros Timeline::* time) const;

  const Job& job_;
  const Timelines& timelines_;
  double usualRan_ = 0;
  double usualStretch_ = 1;
};

} // namespace watchdog
