#pragma once

#include "core/diagnose/delays.h"

namespace watchdog {

// A late rank, and one that waited for it, each took an interval to get from one shared call to the
// next. What the late rank did in its interval, and the waiter did not, has made it late.
struct ComparedStretch {
  Interval ofLate;
  Rank waiter = kNoRank;
  Interval ofWaiter;
  bool spansSteps = false; // If true, both intervals are the whole measured time, as in a pipeline.
};

// A Charge holds the waiting that one rank has caused.
struct Charge {
  // Each waiter lost this much through this rank. That includes this rank's share of the blame for
  // waits on other ranks, which it had held up.
  TimeByRank lost;
  double direct = 0; // Others waited this long for the rank itself, through its own doing.
  double directOnGpu = 0;
  std::vector<ComparedStretch> comparisons;
};

struct Charges {
  Interval span;
  size_t ranks = 0;
  std::map<Rank, Charge> byRank;
  bool recurs = false; // If false, most of the time was lost in a single wait.

  // Returns the share of the job's time that is lost, given the time that each waiter has `lost`.
  double costOf(const TimeByRank& lost) const;
  double cost() const;
};

// Charges each wait to the rank that arrived last, or to the one that held that rank up.
Charges chargeWaits(const Timelines& timelines);

// Returns the ranks with at least a quarter of the largest time. The others' times are noise.
TimeByRank mainRanksOf(TimeByRank times);
// Returns the entry with the largest time. There must be one.
std::pair<Rank, double> largestOf(const TimeByRank& times);
double sumOf(const TimeByRank& times);

} // namespace watchdog
