#pragma once

#include "core/diagnose/arrivals.h"

namespace watchdog {

// Times are summed in microseconds, as doubles, because most are weighted.
using TimeByRank = std::map<Rank, double>;

struct Interval {
  Micros from = 0;
  Micros until = 0;

  double length() const {
    return static_cast<double>(std::max<Micros>(until - from, 0));
  }
};

// Returns the span of time that all of the timelines cover.
Interval commonSpanOf(const Timelines& timelines);

// A Delay is a time for which a rank was held up because another had not arrived.
struct Delay : Interval {
  Rank late = kNoRank;
  const TimedCall* call = nullptr;
  bool isOnGpu = false;
  double lost = 0; // This leaves out the part of the interval in which the rank went on working.
};

// Returns the times within `span` for which a rank was held up, in order. No two of them overlap.
std::vector<Delay> delaysOf(
    Rank rank, const Timeline& timeline, const Arrivals& arrivals, Interval span);

} // namespace watchdog
