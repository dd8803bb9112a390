#pragma once

#include <string>
#include <vector>

#include "core/diagnose/wait_graph.h"

namespace watchdog {

// A rank may be missing from a call because it waits in a communicator outside the default group
// (another "world"). Each world's coordinator follows its own part of such waits.

// A Crossing is a rank that others wait for here, while it waits in an unrelated communicator.
struct Crossing {
  Rank waiter = kNoRank; // This rank waits, directly or not, for `rank`.
  WaitId wait = 0;
  Rank rank = kNoRank; // This rank is needed here, but waits in the other communicator.
  WaitId outsideWait = 0;
};

// A hang may span unrelated communicators ("worlds"). A Leg is its chain of waits in one of them.
struct Leg {
  // This hashes the process and the wait at which the chain leaves this world, alike in all worlds.
  uint64_t crossing = 0;
  std::string text; // This line of the message says who waits, and where.
  bool isFirm = false; // If true, only the next leg can end these waits, so a cycle is proof.
  Millis shortestTimeout = kNever; // This is the least among the timeouts that can be caught.
  Millis longestTimeout = 0;
  Millis leastTimeLeft = kNever; // This is the least time until a timeout that a `try` will catch.
  Millis mostTimeLeft = 0;
};

// Returns a few ranks that others have long waited for, and that wait in an unrelated communicator.
std::vector<Crossing> findCrossings(const WaitGraph& graph);

// Follows who waits for whom, from this wait on. Returns nothing if the wait is over or only slow.
std::optional<Finding> traceWait(const Job& job, Rank rank, WaitId wait);
// Returns the wait to follow next, if all the suspects are blocked in an unrelated communicator.
std::optional<Crossing> crossingOf(const Job& job, const Finding& finding);
Leg measureLeg(const Job& job, const Finding& finding, const Crossing& crossing);

bool isProvedCycle(const std::vector<Leg>& legs);
Finding asCycleAcrossWorlds(Finding finding);

} // namespace watchdog
