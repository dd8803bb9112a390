#include "core/diagnose/finding.h"

#include <algorithm>

namespace watchdog {

std::optional<Focus> Finding::focus() const {
  constexpr uint64_t kHistory = 16;
  if (stuck.call == nullptr || stuck.lane == 0 || isTransfer(stuck.call->signature.op) ||
      isByName) {
    return std::nullopt;
  }
  const uint64_t slot = stuck.call->slot;
  return Focus{stuck.lane, slot - std::min(slot, kHistory), slot};
}

void chooseStuckCall(Finding& finding) {
  const RankSet suspects(finding.suspects);
  const auto preference = [&](const Involved& each) {
    const bool direct = each.waitsFor && suspects.contains(each.waitsFor->lowest());
    // On NCCL a send only looks stuck when the receive in its batch is.
    const bool sends = each.wait->kind == WaitKind::Transfer && each.call->signature.op == Op::Send;
    const bool destroys = each.wait->kind == WaitKind::Destroy; // it only waits for the calls
    return std::tuple(!direct, destroys, sends, each.rank, each.call->slot);
  };
  for (const Involved& each : finding.involved) {
    if (each.role == Role::Waiter &&
        (finding.stuck.wait == nullptr || preference(each) < preference(finding.stuck))) {
      finding.stuck = each;
    }
  }
}

bool Finding::hasMismatchCompleted() const {
  return (!divergences.empty() && !divergences.front().inPackage) ||
         std::any_of(involved.begin(), involved.end(), [](const Involved& each) {
           return each.role == Role::Caller && each.call->done;
         });
}

bool Finding::canOnlyWarn(const Job& job) const {
  const auto onlyWarns = [&](Rank rank, LaneId id) {
    const LaneState* lane = job[rank].snapshot.lane(id);
    return lane != nullptr && lane->has(Trait::OnlyWarns);
  };
  // A server may catch the failure of such a set-up, and nothing frees it before torch gives up.
  const bool joinsOtherWorld = stuck.wait != nullptr && stuck.wait->kind == WaitKind::Init &&
                               !job[stuck.rank].identity.world.empty() && stuck.wait->torchLimit &&
                               std::ranges::none_of(involved, [](const Involved& each) {
                                 return each.wait != nullptr && !each.wait->error.empty();
                               });
  return joinsOtherWorld || onlyWarns(stuck.rank, stuck.lane) ||
         (trigger.wait != nullptr && onlyWarns(trigger.rank, trigger.wait->lane));
}

const Death& Finding::death(const Job& job) const {
  const auto announced = std::ranges::find_if(
      suspects, [&](Rank rank) { return !job[rank].death.reportPath.empty(); });
  return job[cause == Cause::Lost && announced != suspects.end() ? *announced : kNoRank].death;
}

bool Finding::hasBarrierGivenUp() const {
  return trigger.wait != nullptr && isFailedBarrier(*trigger.wait);
}

const LaneState* laneOf(const Job& job, const Involved& involved) {
  return job[involved.rank].snapshot.lane(involved.lane);
}

Millis longestSection(const Snapshot& snapshot) {
  Millis longest = 0;
  for (const Wait& wait : snapshot.waits) {
    if (wait.kind == WaitKind::Section && wait.limit != kNever && !wait.isOverdue()) {
      longest = std::max(longest, wait.limit);
    }
  }
  return longest;
}

const Wait* regionOf(const Snapshot& snapshot, WaitKind kind) {
  const Wait* innermost = nullptr;
  for (const Wait& wait : snapshot.waits) {
    if (wait.kind == kind && (innermost == nullptr || !innermost->isOverdue())) {
      innermost = &wait;
    }
  }
  return innermost;
}

} // namespace watchdog
