#include "core/wording/timed_steps.h"

#include "core/diagnose/arrivals.h"
#include "core/wording/phrases.h"

namespace watchdog {

std::map<Rank, std::vector<TimedStep>> timedStepsOf(const Job& job) {
  Timelines timelines;
  Micros now = -kNotYet;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    if (const Timeline& own = *job[rank].snapshot.timeline; !own.calls.empty()) {
      timelines[rank] = own;
      now = std::max(now, own.until);
    }
  }
  for (auto& [rank, timeline] : timelines) {
    timeline.shift(-now);
  }
  const Arrivals arrivals(timelines);
  std::map<Rank, std::vector<TimedStep>> steps;
  for (const auto& [rank, timeline] : timelines) {
    for (const TimedCall& call : timeline.calls) {
      const auto* last = arrivals.lastFor(rank, call);
      const bool waited = last != nullptr && std::min(last->at, call.ended) > call.began;
      steps[rank].push_back(
          {.op = std::string(opName(call.signature.op)),
           .call = call.signature.describe(),
           .group = timeline.groupOf(call).label,
           .seq = call.seq,
           .site = placeOf(timeline.stackAt(call.place)),
           .issued = call.issued,
           .arrived = timeline.arrivalAt(call),
           .ended = call.ended,
           .waitedFor = waited ? last->rank : kNoRank,
           .waitedFrom = waited ? call.began : kNotYet,
           .waitedUntil = waited ? std::min(last->at, call.ended) : kNotYet});
    }
  }
  return steps;
}

void addTimelines(const Job& job, std::vector<RankSummary>& summaries) {
  for (const auto& [rank, steps] : timedStepsOf(job)) {
    for (RankSummary& summary : summaries) {
      if (summary.timeline.empty() && summary.ranks.contains(rank)) {
        const auto kept = std::min<ptrdiff_t>(std::ssize(steps), kTimedCallsInReport);
        summary.timeline.assign(steps.end() - kept, steps.end());
      }
    }
  }
}

} // namespace watchdog
