#include "core/coordinator/relays.h"

namespace watchdog {
namespace {

// Turns a hang that rank `from` has had in another communicator into a verdict for this one. Ranks
// that only wait for `from` are treated as if it had left, so that they may regroup.
Verdict verdictOf(const Job& job, Rank from, Relay relay) {
  Verdict verdict{.id = newVerdictId(), .report = std::move(relay.report), .isRelayed = true};
  std::set<LaneId> lanes(relay.lanes.begin(), relay.lanes.end());
  std::vector<Rank> scope;
  const auto finding = traceWait(job, from, relay.tracedWait);
  const Wait* traced = job[from].snapshot.wait(relay.tracedWait);
  const LaneState* lane = traced != nullptr ? job[from].snapshot.lane(traced->lane) : nullptr;
  // Replicas are built to outlive each other, so one that has given up takes no other with it.
  const bool mayRegroup = lane != nullptr && lane->has(Trait::OwnerKeepsDeadline) &&
                          lane->has(Trait::CanReleaseWaiter) &&
                          verdict.report.cause != Cause::Deadlock;
  if (finding && !mayRegroup) {
    scope = finding->scope;
    lanes.insert(finding->lanes.begin(), finding->lanes.end());
    noteCrossing(job, *finding, verdict);
  } else {
    const auto isOnFailedLane = [&](const Wait& each) { return lanes.contains(each.lane); };
    scope = job.ranksWhere([&](const Member& member) {
      return member.isActive() && std::ranges::any_of(member.snapshot.waits, isOnFailedLane);
    });
    verdict.survivable = true;
    verdict.cutOff = lanes.empty() ? RankSet() : RankSet({from});
  }
  const auto speaker = std::ranges::find_if(scope, [&](Rank rank) { return rank != from; });
  verdict.speaker = speaker != scope.end() ? *speaker : kNoRank;
  verdict.scope = RankSet(scope);
  verdict.lanes.assign(lanes.begin(), lanes.end());
  return verdict;
}

} // namespace

void Relays::issue(Millis now) {
  while (!queued_.empty() && !verdicts_.isSpreading()) {
    auto [from, relay] = std::move(queued_.front());
    queued_.pop_front();
    std::ranges::sort(relay.lanes);
    if (!verdicts_.hasFailed(relay.lanes, relay.report.incident)) {
      verdicts_.spread(verdictOf(roster_.job(), from, std::move(relay)), now);
    }
  }
}

} // namespace watchdog
