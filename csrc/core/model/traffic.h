#pragma once

#include "core/base/time.h"
#include "core/model/rank_set.h"

namespace watchdog {

// What the kernel shows of one rank's connections in one group. The defaults mean "not observed".
struct Traffic {
  Millis quietFor = kNever; // since bytes last moved
  RankSet mayDeliver; // the peers from which data may still be on its way
  WATCHDOG_FIELDS(quietFor, mayDeliver)
};

} // namespace watchdog
