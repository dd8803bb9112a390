#include "core/coordinator/fences.h"

namespace watchdog {

void Fences::onStatus(Rank rank, const Snapshot& snapshot, Millis now) {
  for (const Wait& wait : snapshot.waits) {
    if (wait.kind == WaitKind::Fence &&
        fences_.try_emplace({rank, wait.id}, Fence{wait.lane, wait.call.slot}).second) {
      checks_ = {};
      firstFenceAt_ = std::min(firstFenceAt_, now);
    }
  }
}

// Hashes already cover each full run of calls, so only the last, partial run has to be fetched.
void Fences::addTo(Inquiry& inquiry) {
  const uint64_t span = digestSpan(roster_.worldSize());
  for (auto& [waiter, fence] : fences_) {
    const Focus focus{fence.lane, ((fence.slot - 1) / span * span) + 1, fence.slot};
    if (std::ranges::find(inquiry.focus, focus) == inquiry.focus.end()) {
      inquiry.focus.push_back(focus);
    }
    fence.state = State::Asked;
  }
}

// Returns whether the stored snapshots show every member's calls up to `slot`. A member whose
// watchdog is off, or has not connected in time, is not waited for.
bool Fences::isCheckedUpTo(const LaneState& lane, uint64_t slot, Millis now) const {
  const bool hadTimeToJoin = now - firstFenceAt_ >= silenceLimitOf(roster_.worldSize());
  return std::ranges::all_of(lane.members.list(), [&](Rank rank) {
    const Member& member = roster_.job()[rank];
    if (member.presence == Presence::Unknown) {
      return member.snapshot.life == Life::Disabled || hadTimeToJoin;
    }
    const LaneState* own = member.snapshot.lane(lane.id);
    const bool runs = member.snapshot.life == Life::Running;
    if (own == nullptr || own->issued < slot || (runs && !member.isActive())) {
      return false;
    }
    // A call is counted at once, but listed in a snapshot only when the backend has accepted it.
    const bool isEntering = runs && own->issued == slot && own->base < slot &&
                            own->callAt(slot) == nullptr && lane.callAt(slot) != nullptr;
    return !isEntering;
  });
}

void Fences::settle(bool foundMismatch, bool hadNewcomer, Millis now) {
  const Job& job = roster_.job();
  const auto comparable = isEmpty() ? std::unordered_set<LaneId>{} : comparableLanes(job);
  // Most ranks wait at the same fence, so each is judged once.
  std::map<std::pair<LaneId, uint64_t>, bool> checked;
  std::map<LaneId, bool> vouched;
  const auto isUnknown = [&](Rank rank) { return job[rank].presence == Presence::Unknown; };
  std::erase_if(fences_, [&](const auto& each) {
    const auto [rank, wait] = each.first;
    const Fence& fence = each.second;
    if (fence.state == State::New) {
      return false;
    }
    const LaneState* lane = job[rank].snapshot.lane(fence.lane);
    if (lane == nullptr || job[rank].snapshot.wait(wait) == nullptr || !job[rank].isActive()) {
      return true;
    }
    const auto [isChecked, isNew] = checked.try_emplace({fence.lane, fence.slot});
    if (isNew) {
      isChecked->second = !comparable.contains(fence.lane) ||
                          (!hadNewcomer && isCheckedUpTo(*lane, fence.slot, now));
      vouched[fence.lane] =
          comparable.contains(fence.lane) && std::ranges::none_of(lane->members.list(), isUnknown);
    }
    const bool isClear = isChecked->second && !foundMismatch && !digests_.hasLead(fence.lane);
    if (isClear) {
      roster_.send(rank, FenceCleared{wait, fence.lane, vouched[fence.lane]});
    }
    return isClear;
  });
  checks_.postpone(now, fenceGapsOf(roster_.worldSize()));
}

} // namespace watchdog
