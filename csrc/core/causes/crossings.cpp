#include "core/causes/crossings.h"

#include <algorithm>
#include <functional>

#include "core/base/hash.h"
#include "core/causes/rules.h"

namespace watchdog {
namespace {

// Says whether no thread or callback of the rank can make a call until this wait ends.
bool isHeldOnlyBy(const Snapshot& own, const Wait& wait) {
  const auto mayFreeIt = [&](const Wait& other) {
    return other.hasFuture || (other.hold != Hold::None && other.call.thread != wait.call.thread);
  };
  return !own.threads.empty() && !own.othersMayCall && !own.inDebugger &&
         wait.hold == Hold::Certain && !wait.timed && wait.age >= kSettleTime &&
         std::ranges::none_of(own.waits, mayFreeIt);
}

// Says whether every wait of the finding blocks its rank, and cannot end without the missing ranks.
// Only such waits can be part of a proved deadlock across communicators.
bool isFirmChain(const Job& job, const Finding& finding) {
  const WaitGraph graph(job);
  return std::ranges::all_of(finding.involved, [&](const Involved& each) {
    const auto isFirmThere = [&](const Waiter& waiter) {
      const Meeting& meeting = graph.meetings[waiter.meeting];
      const Signature& call = waiter.wait->call.signature;
      const bool lacksRoot = isRooted(call.op) && meeting.missing == std::vector{call.peer};
      const bool needsAll = !meeting.isFromAnyRank() &&
                            (!meeting.partial || lacksRoot || meeting.missing.size() == 1);
      return waiter.wait == each.wait && meeting.firm && needsAll && meeting.unknown.empty() &&
             !meeting.has(Trait::OnlyWarns) && isHeldOnlyBy(job[each.rank].snapshot, *each.wait);
    };
    const auto& waits = graph.waitsOf[each.rank];
    return each.role != Role::Waiter || std::ranges::any_of(waits, isFirmThere);
  });
}

} // namespace

std::vector<Crossing> findCrossings(const WaitGraph& graph) {
  constexpr size_t kMostCrossings = 4;
  std::vector<Crossing> crossings;
  for (const Meeting& meeting : graph.meetings) {
    for (const Rank rank : meeting.age() >= kSettleTime ? meeting.missing : std::vector<Rank>{}) {
      const Member& member = graph.job[rank];
      const Wait* outside = member.isActive() ? outsideWaitOf(member.snapshot) : nullptr;
      if (outside != nullptr && outside->age >= kSettleTime && crossings.size() < kMostCrossings) {
        crossings.push_back({meeting.waiters.front().rank, meeting.wait().id, rank, outside->id});
      }
    }
  }
  return crossings;
}

std::optional<Finding> traceWait(const Job& job, Rank rank, WaitId wait) {
  if (!job[rank].isActive()) {
    return std::nullopt;
  }
  const WaitGraph graph(job);
  for (const Waiter& waiter : graph.waitsOf[rank]) {
    if (auto finding = waiter.wait->id == wait ? followWait(graph, waiter) : std::nullopt) {
      followUp(graph, *finding);
      return finding;
    }
  }
  return std::nullopt;
}

std::optional<Crossing> crossingOf(const Job& job, const Finding& finding) {
  if (isDeparture(finding.cause) || finding.cause == Cause::Mismatch ||
      finding.variant == Variant::DroppedHandle) {
    return std::nullopt;
  }
  const Involved& stuck = finding.stuck.wait != nullptr ? finding.stuck : finding.trigger;
  std::optional<Crossing> first;
  for (const Rank rank : stuck.wait != nullptr ? finding.suspects : std::vector<Rank>{}) {
    const Wait* outside = job[rank].isActive() ? outsideWaitOf(job[rank].snapshot) : nullptr;
    // A rank that has only just begun to wait in the other communicator was itself late.
    if (outside == nullptr || outside->age < std::min(kSettleTime, stuck.wait->age / 2)) {
      return std::nullopt;
    }
    first = first ? first : Crossing{stuck.rank, stuck.wait->id, rank, outside->id};
  }
  return first;
}

Leg measureLeg(const Job& job, const Finding& finding, const Crossing& crossing) {
  const Identity& who = job[crossing.rank].identity;
  const Snapshot& own = job[crossing.rank].snapshot;
  const Wait* outside = own.wait(crossing.outsideWait);
  Leg leg{
      .crossing = mix(mix(who.pidSpace, who.pid), outside->id),
      .isFirm = finding.stuck.wait != nullptr && isHeldOnlyBy(own, *outside) &&
                isFirmChain(job, finding)};
  for (const Involved& each : finding.involved) {
    if (each.role == Role::Waiter) {
      leg.longestTimeout = std::max(leg.longestTimeout, each.wait->groupTimeout);
      leg.shortestTimeout =
          std::min(leg.shortestTimeout, each.wait->catchable ? each.wait->groupTimeout : kNever);
      const Millis left = each.wait->groupTimeout - each.wait->counted;
      const bool isCaught = each.wait->catchable && each.wait->torchLimit && each.wait->hasHandler;
      leg.leastTimeLeft = std::min(leg.leastTimeLeft, isCaught ? left : kNever);
      leg.mostTimeLeft = std::max(leg.mostTimeLeft, left);
    }
  }
  return leg;
}

// Says whether a cycle of waits across communicators is sure to be a deadlock. A wait that times
// out sooner than the rest may be caught, which would break the cycle.
bool isProvedCycle(const std::vector<Leg>& legs) {
  Millis shortest = kNever;
  Millis longest = 0;
  Millis leastLeft = kNever;
  Millis mostLeft = 0;
  for (const Leg& leg : legs) {
    shortest = std::min(shortest, leg.shortestTimeout);
    longest = std::max(longest, leg.longestTimeout);
    leastLeft = std::min(leastLeft, leg.leastTimeLeft);
    mostLeft = std::max(mostLeft, leg.mostTimeLeft);
  }
  // Each leg's time until its timeout was read at a different moment, so we allow some slack.
  return shortest >= longest && leastLeft >= mostLeft - kSettleTime &&
         std::ranges::all_of(legs, std::mem_fn(&Leg::isFirm));
}

Finding asCycleAcrossWorlds(Finding finding) {
  finding.cause = Cause::Deadlock;
  finding.variant = Variant::AcrossWorlds;
  finding.suspects.clear();
  return finding;
}

} // namespace watchdog
