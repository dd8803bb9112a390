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
    // On NCCL, a send in a batch looks stuck whenever the batch's receive is, so sends come last.
    const bool sends = each.wait->kind == WaitKind::Transfer && each.call->signature.op == Op::Send;
    // destroy_process_group only waits for earlier calls, so it is a poor choice too.
    const bool destroys = each.wait->kind == WaitKind::Destroy;
    // If a GPU is busy in a CUDA graph, a call that it has not started is the better one to name.
    const bool isEarlierWork = finding.variant == Variant::DeviceBusy && each.wait->replayed &&
                               each.wait->started && suspects.contains(each.rank);
    return std::tuple(isEarlierWork, !direct, destroys, sends, each.rank, each.call->slot);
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
         std::ranges::any_of(involved, [](const Involved& each) {
           return each.role == Role::Caller && each.call->done;
         });
}

bool Finding::canOnlyWarn(const Job& job) const {
  const auto onlyWarns = [&](Rank rank, LaneId id) {
    const LaneState* lane = job[rank].snapshot.lane(id);
    return lane != nullptr && lane->has(Trait::OnlyWarns);
  };
  // A server may catch the failure of a group that it makes outside the default one, and nothing
  // can end that group's set-up before torch gives up.
  const bool joinsOtherWorld = stuck.waitsIn(WaitKind::Init) &&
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

std::vector<Involved> Finding::callers() const {
  std::vector<Involved> found = involved;
  std::erase_if(found, [](const Involved& each) { return each.role != Role::Caller; });
  return found;
}

bool Finding::differsFromStuckCall(const Involved& other) const {
  return other.role == Role::Caller &&
         other.call->signature.matchKey() != stuck.call->signature.matchKey();
}

bool Finding::comesFromOneLine(const Job& job) const {
  const auto place = [&](const Involved& each) {
    const Frame* frame = userFrame(stackOf(job, each));
    return std::pair(each.call->signature.op, frame != nullptr ? mixPlace(0, *frame) : 0);
  };
  return std::ranges::all_of(callers(), [&](auto& each) { return place(each) == place(stuck); });
}

std::vector<MismatchSide> sidesOf(const std::vector<Involved>& callers) {
  std::map<uint64_t, size_t> byKey;
  std::vector<MismatchSide> sides;
  for (const Involved& caller : callers) {
    const auto [found, isNew] = byKey.try_emplace(caller.call->signature.matchKey(), sides.size());
    if (isNew) {
      sides.push_back({caller});
    }
    sides[found->second].ranks.push_back(caller.rank);
  }
  std::ranges::stable_sort(sides, {}, [](const MismatchSide& side) { return side.ranks.size(); });
  return sides;
}

std::vector<Rank> minorityOf(const std::vector<MismatchSide>& sides) {
  const auto sizeOf = [](const MismatchSide& side) { return side.ranks.size(); };
  const size_t largest = sizeOf(*std::ranges::max_element(sides, {}, sizeOf));
  std::vector<Rank> ranks;
  for (const MismatchSide& side : sides) {
    if (sizeOf(side) < largest) {
      ranks.insert(ranks.end(), side.ranks.begin(), side.ranks.end());
    }
  }
  return std::ranges::count(sides, largest, sizeOf) == 1 ? ranks : std::vector<Rank>{};
}

void Finding::involve(const std::vector<Rank>& ranks, Role role) {
  for (const Rank rank : ranks) {
    involved.push_back({.rank = rank, .role = role});
  }
}

std::map<Rank, std::vector<Rank>> ranksByWorldSize(const Job& job) {
  std::map<Rank, std::vector<Rank>> bySize;
  for (const Rank rank : job.ranksWhere(std::mem_fn(&Member::isActive))) {
    bySize[job[rank].identity.worldSize].push_back(rank);
  }
  return bySize;
}

RankState stateOf(const Member& member, LaneId lane) {
  const Snapshot& own = member.snapshot;
  if (member.presence == Presence::Unknown) {
    return RankState::Unknown;
  }
  if (!own.gpuFault.empty() || own.seemsCrashed()) {
    return RankState::Crashed;
  }
  if (own.hasLeft() || member.hasClosed(lane) ||
      (own.life == Life::Exiting && !member.isActive())) {
    return RankState::Finished;
  }
  if (member.presence == Presence::Dead || (member.presence != Presence::Live && !own.inDebugger)) {
    return RankState::Lost;
  }
  return own.inDebugger ? RankState::Debugger : RankState::Running;
}

const LaneState* laneOf(const Job& job, const Involved& involved) {
  return job[involved.rank].snapshot.lane(involved.lane);
}

const Stack& stackOf(const Job& job, const Involved& involved) {
  return involved.call != nullptr ? job[involved.rank].snapshot.site(involved.call->site)
                                  : kUnknownMember->snapshot.site(0);
}

bool sharesLaneWithThreads(const Job& job, const Involved& caller) {
  const LaneState* lane = laneOf(job, caller);
  const auto isOther = [&](const Call& call) { return call.thread != caller.call->thread; };
  return lane != nullptr && std::ranges::any_of(lane->calls, isOther);
}

const TransferSequence* droppedOtherEnd(const Job& job, const Involved& waiter) {
  if (!waiter.waitsIn(WaitKind::Transfer)) {
    return nullptr;
  }
  const Call& call = waiter.wait->call;
  const TransferSequence* other =
      counterpartOf(job[call.signature.peer], waiter.rank, *waiter.wait);
  return other != nullptr && other->droppedSlot >= call.slot ? other : nullptr;
}

} // namespace watchdog
