#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "core/diagnose/follow_up.h"

namespace watchdog {
namespace {

// Says whether the overdue wait has reached a timeout of torch's that a job may catch and survive,
// as on Gloo. Our error then goes only to the ranks that would have got torch's.
bool isSurvivable(const Job& job, const Finding& finding) {
  const Wait* trigger = finding.trigger.wait;
  if (trigger == nullptr || !trigger->torchLimit) {
    return false;
  }
  const LaneState* lane = job[finding.trigger.rank].snapshot.lane(trigger->lane);
  return lane == nullptr || lane->has(Trait::DeadlineCanBeCaught);
}

// Returns a transfer's peer. If that closes its connections, the call fails before timing out.
Rank peerOf(const Involved& waiter) {
  return waiter.wait->kind == WaitKind::Transfer ? waiter.call->signature.peer : kNoRank;
}

// Returns the ranks that time out, and so close their connections in that group. Ranks that are
// about to time out count too, or they would get a second report.
std::vector<Rank> ranksThatTimeOut(const Finding& finding) {
  std::vector<Rank> ranks{finding.trigger.rank};
  for (const Involved& each : finding.involved) {
    if (each.role == Role::Waiter && each.lane == finding.trigger.wait->lane &&
        peerOf(each) != finding.trigger.rank &&
        each.wait->counted + std::min(kAboutToTimeOut, each.wait->limit / 4) >= each.wait->limit) {
      ranks.push_back(each.rank);
    }
  }
  return ranks;
}

// Under stock torch, the waits of a deadlock time out in turn, and each closes only its own rank's
// connections in its own group. A job that catches the error can still use the rest.
std::vector<LaneCutOff> ranksThatWouldTimeOut(const Job& job, const Finding& finding) {
  std::vector<Involved> waiters = finding.involved;
  std::erase_if(waiters, [&](const Involved& each) {
    const LaneState* lane = laneOf(job, each);
    return each.role != Role::Waiter || lane == nullptr || !lane->has(Trait::CanReleaseWaiter);
  });
  const auto timeLeft = [](const Wait& wait) {
    const bool hasClock = wait.kind != WaitKind::Transfer || wait.hold != Hold::None;
    return hasClock ? wait.groupTimeout - wait.counted : kNever;
  };
  std::ranges::stable_sort(waiters, {}, [&](const Involved& each) { return timeLeft(*each.wait); });
  std::map<LaneId, std::set<Rank>> byLane;
  for (const Involved& each : waiters) {
    if (!byLane[each.lane].contains(peerOf(each))) {
      byLane[each.lane].insert(each.rank);
    }
  }
  std::vector<LaneCutOff> cutOff;
  cutOff.reserve(byLane.size());
  for (const auto& [lane, ranks] : byLane) {
    cutOff.push_back({lane, RankSet({ranks.begin(), ranks.end()})});
  }
  return cutOff;
}

// Every rank that waits on the group with the mismatch, directly or not, is part of the hang.
void involveOtherWaiters(const WaitGraph& graph, Finding& finding) {
  std::vector<size_t> onLane;
  for (size_t at = 0; at < graph.meetings.size(); ++at) {
    if (graph.meetings[at].wait().lane == finding.stuck.lane) {
      onLane.push_back(at);
    }
  }
  std::unordered_set<Rank> callers;
  for (const Involved& each : finding.callers()) {
    callers.insert(each.rank);
  }
  std::vector<Involved>& involved = finding.involved;
  const ptrdiff_t before = std::ssize(involved);
  graph.involve(graph.upstream({}, onLane), finding);
  const auto isLeftOut = [&](const Involved& each) {
    return each.lane == finding.stuck.lane ? callers.contains(each.rank)
                                           : isOfBackgroundSave(graph.job[each.rank], *each.wait);
  };
  involved.erase(
      std::remove_if(involved.begin() + before, involved.end(), isLeftOut), involved.end());
}

// An NCCL abort lets the kernels that are queued behind it run on garbage, and pass that on to
// their peers. Those groups and ranks must therefore fail too.
void spreadOverDevices(
    const WaitGraph& graph, std::vector<Rank>& scope, std::unordered_set<LaneId>& lanes) {
  std::vector<bool> taken(graph.meetings.size());
  std::vector<bool> aborts(graph.waitsOf.size());
  for (bool grew = true; grew;) {
    grew = false;
    for (size_t at = 0; at < graph.meetings.size(); ++at) {
      const Meeting& meeting = graph.meetings[at];
      const auto isAborted = [&](const Waiter& each) { return aborts[each.rank]; };
      if (taken[at] || !meeting.lacks(Trait::CanReleaseWaiter) || meeting.lane->members.empty() ||
          !(lanes.contains(meeting.wait().lane) ||
            std::ranges::any_of(meeting.waiters, isAborted))) {
        continue;
      }
      taken[at] = grew = true;
      lanes.insert(meeting.wait().lane);
      for (const Waiter& waiter : meeting.waiters) {
        aborts[waiter.rank] = true;
        scope.push_back(waiter.rank);
      }
    }
  }
}

// NCCL communicators that share resources also share their abort flag, so all must fail together.
// Returns whether that adds any.
bool spreadOverSharers(const Job& job, std::unordered_set<LaneId>& lanes) {
  std::unordered_set<LaneId> sharers;
  for (const Member& member : job.members) {
    for (const LaneState& lane : member.snapshot.lanes) {
      if (lane.has(Trait::SharesAbort) && !lane.closed) {
        sharers.insert(lane.id);
      }
    }
  }
  const size_t before = lanes.size();
  if (std::ranges::any_of(sharers, [&](LaneId id) { return lanes.contains(id); })) {
    lanes.merge(sharers);
  }
  return lanes.size() > before;
}

// Only the ranks whose call torch refused raise. The others are told if the error ends such a rank.
void confineToRefused(Finding& finding) {
  finding.survivable = true;
  for (const Involved& each : finding.involved) {
    if (each.wait->onOtherGpu && !each.wait->error.empty()) {
      finding.scope.push_back(each.rank);
    }
  }
}

// Torch has ended the monitored_barrier by itself, and the job may expect just that error. No group
// fails, and only the ranks that get torch's error get ours.
void confineToFailedBarrier(const WaitGraph& graph, Finding& finding) {
  finding.survivable = true;
  std::set<Rank> scope;
  for (const Waiter& failed : graph.waitsOf[finding.trigger.rank]) {
    for (const auto& [rank, wait, _] : graph.meetings[failed.meeting].waiters) {
      if (failed.wait == finding.trigger.wait &&
          (wait->call.signature.op == Op::MonitoredBarrier || !wait->error.empty())) {
        scope.insert(rank);
      }
    }
  }
  std::set<Rank> spared;
  for (const Involved& each : finding.involved) {
    if (each.role != Role::Bystander && !scope.contains(each.rank) &&
        !graph.job[each.rank].hasDeparted()) {
      spared.insert(each.rank);
    }
  }
  finding.scope.assign(scope.begin(), scope.end());
  finding.spared.assign(spared.begin(), spared.end());
}

// Decides which ranks close their Gloo connections, as they would have under stock torch.
void setCutOff(const Job& job, bool survivable, Finding& finding) {
  finding.survivable = survivable || isDeparture(finding.cause);
  if (finding.survivable) {
    finding.cutOff = survivable ? ranksThatTimeOut(finding) : finding.suspects;
  }
  if (survivable && isDeparture(finding.cause)) {
    finding.cutOff.insert(finding.cutOff.end(), finding.suspects.begin(), finding.suspects.end());
  }
  if (finding.cause == Cause::Deadlock && !survivable) {
    finding.cutOffByLane = ranksThatWouldTimeOut(job, finding);
  }
}

std::vector<Rank> sortedOnce(std::vector<Rank> ranks) {
  std::ranges::stable_sort(ranks); // A merge is fast on runs that are already in order.
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

void setRanksToTell(
    const Job& job, std::vector<Rank> scope, std::vector<Rank> spared, Finding& finding) {
  scope = sortedOnce(std::move(scope));
  // A rank that has left cannot raise, and one whose GPU failed has CUDA's own error. A frozen rank
  // raises if it ever wakes.
  const auto hasLeft = [&](Rank rank) {
    const bool suspect = std::ranges::binary_search(finding.suspects, rank);
    return job[rank].hasDeparted() ||
           (suspect && (finding.cause == Cause::Finished || finding.cause == Cause::Crashed));
  };
  std::erase_if(scope, hasLeft);
  // If every rank of the mismatch has left, only those that have yet to make the call can be told.
  if (finding.cause == Cause::Mismatch && scope.empty()) {
    for (const Involved& each : finding.involved) {
      if (job[each.rank].isActive()) {
        scope.push_back(each.rank);
      }
    }
    scope = sortedOnce(std::move(scope));
  }
  std::erase_if(
      spared, [&](Rank rank) { return hasLeft(rank) || std::ranges::binary_search(scope, rank); });
  finding.scope = std::move(scope);
  finding.spared = sortedOnce(std::move(spared));
}

} // namespace

void setScope(const WaitGraph& graph, Finding& finding) {
  if (finding.refused) {
    confineToRefused(finding);
    return;
  }
  if (finding.hasBarrierGivenUp()) {
    confineToFailedBarrier(graph, finding);
    return;
  }
  if (finding.cause == Cause::Mismatch) {
    involveOtherWaiters(graph, finding);
  }
  const bool survivable = isSurvivable(graph.job, finding);
  setCutOff(graph.job, survivable, finding);
  const RankSet cutOff(finding.cutOff);
  const auto timesOut = [&](const Involved& each) {
    return each.role == Role::Waiter && each.lane == finding.trigger.wait->lane &&
           (each.wait->kind != WaitKind::Transfer || cutOff.contains(each.rank) ||
            cutOff.contains(each.call->signature.peer));
  };
  std::vector<Rank> scope;
  std::vector<Rank> spared;
  std::unordered_set<LaneId> lanes;
  for (const Involved& each : finding.involved) {
    if (each.role == Role::Bystander) {
      continue;
    }
    if (survivable && !timesOut(each)) {
      spared.push_back(each.rank);
      continue;
    }
    scope.push_back(each.rank);
    if (each.lane != 0 && each.role != Role::Missing) {
      lanes.insert(each.lane);
    }
  }
  spreadOverDevices(graph, scope, lanes);
  finding.abortIsShared = spreadOverSharers(graph.job, lanes);
  if (finding.abortIsShared) {
    spreadOverDevices(graph, scope, lanes);
  }
  finding.forestallsDump = std::ranges::any_of(finding.involved, [&](auto& each) {
    const LaneState* lane = laneOf(graph.job, each);
    return lanes.contains(each.lane) && lane != nullptr && lane->has(Trait::DumpsAtTimeout);
  });
  setRanksToTell(graph.job, std::move(scope), std::move(spared), finding);
  finding.lanes.assign(lanes.begin(), lanes.end());
  std::ranges::sort(finding.lanes);
}

} // namespace watchdog
