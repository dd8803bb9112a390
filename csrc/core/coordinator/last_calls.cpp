#include "core/coordinator/last_calls.h"

namespace watchdog {

void LastCalls::onStatus(Rank rank, const Status& status, Millis now) {
  if (!status.wantsComparison) {
    leavers_.erase(rank);
  } else if (leavers_.try_emplace(rank, Leaver{now}).second) {
    checks_ = {};
  }
}

// Every answer has the hashes of a rank's latest calls, and a large job compares only those. A
// small job also fetches the calls, because some hashes may have gone to an earlier coordinator.
void LastCalls::addTo(Inquiry& inquiry) {
  lastSlots_.clear();
  for (auto& [rank, leaver] : leavers_) {
    leaver.isAskedFor = true;
    for (const LaneState& lane : roster_.job()[rank].snapshot.lanes) {
      if (!isLarge(roster_.worldSize()) && lane.issued > lane.base && !lane.failed) {
        lastSlots_.emplace(lane.id, lane.issued);
      }
    }
  }
  const uint64_t span = digestSpan(roster_.worldSize());
  for (const auto& [lane, slot] : lastSlots_) {
    inquiry.focus.push_back({lane, slot - std::min(slot, span) + 1, slot});
  }
}

// A call is counted at once, but a snapshot lists it only once the backend has accepted it.
bool LastCalls::isAnyCallUnlisted() const {
  return std::ranges::any_of(lastSlots_, [&](const auto& last) {
    return std::ranges::any_of(roster_.job().members, [&](const Member& member) {
      const LaneState* lane = member.isActive() ? member.snapshot.lane(last.first) : nullptr;
      return lane != nullptr && lane->issued == last.second && lane->base < last.second &&
             lane->callAt(last.second) == nullptr;
    });
  });
}

void LastCalls::settle(bool mayDiffer, Millis now) {
  const bool isUnlisted = !isEmpty() && isAnyCallUnlisted();
  std::erase_if(leavers_, [&](const auto& each) {
    const auto& [rank, leaver] = each;
    const bool awaitsCall = isUnlisted && now - leaver.since < 2 * kEnteringTime;
    const bool mayLeave = leaver.isAskedFor && !mayDiffer && !awaitsCall;
    if (mayLeave) {
      roster_.send(rank, LastCallsCompared{});
    }
    return mayLeave || !roster_.job()[rank].isActive();
  });
  checks_.postpone(now, fenceGapsOf(roster_.worldSize()));
}

} // namespace watchdog
