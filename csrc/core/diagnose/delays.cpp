#include "core/diagnose/delays.h"

#include <algorithm>

namespace watchdog {
namespace {

// Picks the training thread's calls whose waits count as lost time. Calls that overlap with a GPU's
// computation all show the same lateness, so only one counts for each group and pass: the first of
// a forward pass, or the last of a backward pass.
std::vector<const TimedCall*> callsThatHoldUp(const Timeline& timeline) {
  std::vector<const TimedCall*> calls;
  std::map<std::pair<uint32_t, uint64_t>, const TimedCall*> byPhase;
  for (const TimedCall& call : timeline.calls) {
    if (call.thread == timeline.thread && call.phase == 0) {
      calls.push_back(&call);
    } else if (call.thread == timeline.thread) {
      const TimedCall*& chosen = byPhase[{call.group, call.phase}];
      chosen = chosen == nullptr || call.phase % 2 == 1 ? &call : chosen;
    }
  }
  for (const auto& [phase, call] : byPhase) {
    calls.push_back(call);
  }
  return calls;
}

// Returns the share of these delays in which stack samples show the thread blocked. A thread may go
// on working after it has taken a call's future, and then loses no time.
double blockedShareIn(const std::vector<Delay>& delays, const Timeline& timeline) {
  int seen = 0;
  int blocked = 0;
  for (const StackSample& sample : timeline.samples) {
    const auto delay = std::ranges::upper_bound(delays, sample.at, {}, &Delay::until);
    if (delay != delays.end() && delay->from <= sample.at && !delay->isOnGpu) {
      ++seen;
      blocked += sample.doing == Doing::Call ? 1 : 0;
    }
  }
  return seen > 0 ? static_cast<double>(blocked) / seen : 1;
}

} // namespace

Interval commonSpanOf(const Timelines& timelines) {
  Interval span{-kNotYet, kNotYet};
  for (const auto& [rank, timeline] : timelines) {
    span = {std::max(span.from, timeline.from), std::min(span.until, timeline.until)};
  }
  return span;
}

std::vector<Delay> delaysOf(
    Rank rank, const Timeline& timeline, const Arrivals& arrivals, Interval span) {
  const std::vector<const TimedCall*> calls = callsThatHoldUp(timeline);
  std::vector<Micros> beginnings(calls.size());
  std::ranges::transform(calls, beginnings.begin(), &TimedCall::began);
  std::ranges::sort(beginnings);
  std::map<Micros, Delay> byStart;
  for (const TimedCall* call : calls) {
    const auto* last = call->ended != kNotYet ? arrivals.lastFor(rank, *call) : nullptr;
    if (last == nullptr || last->at <= call->began) {
      continue;
    }
    // A rank that went on to begin another call was not held up before that.
    const Micros start = *(std::ranges::lower_bound(beginnings, last->at) - 1);
    const Interval held{std::max(start, span.from), std::min({last->at, call->ended, span.until})};
    if (held.length() > 0 && held.length() > byStart[held.from].length()) {
      byStart[held.from] = {held, last->rank, call, timeline.groupOf(*call).isOnGpu};
    }
  }
  std::vector<Delay> delays;
  delays.reserve(byStart.size());
  for (const auto& [start, delay] : byStart) {
    delays.push_back(delay);
  }
  const double blockedShare = blockedShareIn(delays, timeline);
  for (Delay& delay : delays) {
    delay.lost = delay.length() * (delay.isOnGpu ? 1 : blockedShare);
  }
  return delays;
}

} // namespace watchdog
