#pragma once

#include <string>
#include <vector>

#include "core/diagnose/wait_graph.h"

namespace watchdog {

// A chain of waits can lead from one world into another, through a process that is in both. No
// coordinator sees all of it, so each follows its own part. These functions are pure.

// Where a chain leaves this world.
struct Crossing {
  Rank waiter = kNoRank; // whose wait it starts from
  WaitId wait = 0;
  Rank rank = kNoRank; // which is needed, and waits in another world
  WaitId outsideWait = 0;
};

// One world's part of a chain, which ends at a crossing.
struct Leg {
  uint64_t crossing = 0; // equal in every world for the same wait of the same process
  std::string text; // who waits, and where
  bool isFirm = false; // nothing but the wait at its end can free it
  Millis shortestTimeout = kNever; // of its waits that may be caught
  Millis longestTimeout = 0;
  Millis leastTimeLeft = kNever; // of its waits that have a handler for their timeout
  Millis mostTimeLeft = 0;
  WATCHDOG_FIELDS(
      crossing, text, isFirm, shortestTimeout, longestTimeout, leastTimeLeft, mostTimeLeft)
};

// A few of those whose waits have all lasted for a while.
std::vector<Crossing> findCrossings(const WaitGraph& graph);

// Where the chain of this wait ends within the world. Nothing if the wait is over, or may only be
// slow.
std::optional<Finding> traceWait(const Job& job, Rank rank, WaitId wait);
// Nothing if its suspects are where the whole chain ends.
std::optional<Crossing> crossingOf(const Job& job, const Finding& finding);
Leg legOf(const Job& job, const Finding& finding, const Crossing& crossing);

// Whether nothing can break the cycle that these legs form.
bool isProvedCycle(const std::vector<Leg>& legs);
// Both take the last world's finding, and the legs before it.
Report explainChain(const Job& job, Finding finding, const std::vector<Leg>& legs);
Report explainCycle(const Job& job, Finding finding, const std::vector<Leg>& legs);

} // namespace watchdog
