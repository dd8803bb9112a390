#include <algorithm>

#include "core/base/hash.h"
#include "core/causes/rules.h"

namespace watchdog {
namespace {

using Callers = std::vector<Involved>; // The callers are sorted by rank.

// Checks whether the ranks' calls for one collective match. Most do, so it keeps no list of ranks.
struct SlotCheck {
  Signature latest;
  uint64_t balance = 0;
  size_t callers = 0;
  bool differs = false;
  bool givesUp = false;

  void add(const Call& call, const LaneState& lane) {
    if (call.signature.bytes == Signature::kIncomparable) {
      return;
    }
    Signature own = call.signature;
    if (callers > 0 && lane.has(Trait::Declared)) { // Libraries outside torch may omit arguments.
      own = own.completedBy(latest);
      latest = latest.completedBy(own);
    }
    differs = differs || (callers > 0 && own.matchKey() != latest.matchKey());
    // A monitored_barrier with its own timeout is the program's own check for a mismatch.
    givesUp = givesUp || (call.signature.op == Op::MonitoredBarrier && call.signature.timed);
    latest = own;
    balance += call.balance;
    ++callers;
  }
};

struct LaneCheck {
  const LaneState* lane = nullptr;
  std::map<uint64_t, SlotCheck> slots;
};

Callers callersOf(const Job& job, const LaneState& lane, uint64_t slot) {
  Callers callers;
  for (const Rank rank : lane.members.list()) {
    const LaneState* own = job[rank].snapshot.lane(lane.id);
    const Call* call = own != nullptr ? own->callAt(slot) : nullptr;
    if (call != nullptr && call->signature.bytes != Signature::kIncomparable) {
      callers.push_back({.rank = rank, .role = Role::Caller, .call = call, .lane = lane.id});
    }
  }
  return callers;
}

// If one call has more ranks than any other, all the other ranks are suspects. A tie has none.
void takeSides(const Callers& callers, Finding& finding) {
  const std::vector<MismatchSide> sides = sidesOf(callers);
  finding.suspects = minorityOf(sides);
  finding.stuck = finding.suspects.empty() ? callers.front() : sides.back().first;
}

// Finds the ranks that are party to every disagreement on all_to_all splits. A disagreement between
// ranks i and j leaves a term t in the sum of all ranks' `balance`. Rank k is party to all if the
// sum of t(i-k)(j-k) is 0, which follows from the sums of t, t(i+j) and t*i*j.
std::vector<Rank> partiesToAllDisputes(const Callers& callers) {
  Call total;
  for (const Involved& each : callers) {
    total.balance += each.call->balance;
    total.balanceBySum += each.call->balanceBySum;
    total.balanceByProduct += each.call->balanceByProduct;
  }
  std::vector<Rank> parties;
  for (const Involved& each : callers) {
    const auto rank = static_cast<uint64_t>(each.rank);
    if (total.balanceBySum != 0 &&
        total.balanceByProduct + (rank * rank * total.balance) == rank * total.balanceBySum) {
      parties.push_back(each.rank);
    }
  }
  return parties;
}

void blameSplits(const Callers& callers, Finding& finding) {
  const auto isWhole = [&](const Involved& each) {
    return each.call->sendBytes.size() == callers.size() &&
           each.call->recvBytes.size() == callers.size();
  };
  if (!std::ranges::all_of(callers, isWhole)) {
    const std::vector<Rank>& parties = finding.witnesses = partiesToAllDisputes(callers);
    finding.suspects = parties.size() == 1 ? parties : std::vector<Rank>{};
    // The changed key makes the coordinator ask again, now for the disputing ranks' split sizes.
    finding.key = mix(finding.key, parties.size());
    return;
  }
  std::vector<size_t> disputes(callers.size());
  size_t total = 0;
  for (size_t from = 0; from < callers.size(); ++from) {
    for (size_t to = 0; to < callers.size(); ++to) {
      if (callers[from].call->sendBytes[to] != callers[to].call->recvBytes[from]) {
        ++total;
        ++disputes[from];
        disputes[to] += from != to ? 1 : 0;
      }
    }
  }
  if (total > 0 && std::count(disputes.begin(), disputes.end(), total) == 1) {
    const auto at = std::find(disputes.begin(), disputes.end(), total) - disputes.begin();
    finding.suspects = {callers[at].rank};
  }
}

// Says whether the backend may overlook the mismatch, and complete the calls with wrong values.
bool canComplete(const Callers& callers, const LaneState& lane) {
  const Signature& first = callers.front().call->signature;
  return lane.has(Trait::ComparesNothing) ||
         std::ranges::all_of(callers, [&](const Involved& each) {
           const Signature& own = each.call->signature;
           const bool anySizeFits = own.op == Op::Broadcast; // Gloo lets the root send fewer bytes.
           return own.op == first.op && own.peer == first.peer &&
                  (own.bytes == first.bytes || anySizeFits);
         });
}

Finding describeMismatch(
    const WaitGraph& graph, const LaneState& lane, uint64_t slot, bool splits) {
  Finding finding{.cause = Cause::Mismatch, .urgency = Urgency::Proof, .key = mix(lane.id, slot)};
  const Callers callers = callersOf(graph.job, lane, slot);
  takeSides(callers, finding);
  if (splits) {
    finding.variant = Variant::Splits;
    blameSplits(callers, finding);
  }
  finding.involved = callers;
  finding.tainted = canComplete(callers, lane) || finding.hasMismatchCompleted();
  for (const Rank rank : lane.members.list()) {
    const Member& member = graph.job[rank];
    const LaneState* own = member.snapshot.lane(lane.id);
    if (own == nullptr || own->callAt(slot) == nullptr) {
      finding.involved.push_back({.rank = rank, .role = Role::Bystander, .lane = lane.id});
      const bool mayBeJoining = member.presence == Presence::Unknown;
      finding.awaitsMembers = finding.awaitsMembers || member.isActive() || mayBeJoining;
    }
  }
  return finding;
}

// Reports a monitored_barrier that timed out because some members were in other calls.
std::optional<Finding> describeFailedBarrier(
    const WaitGraph& graph, const LaneState& lane, uint64_t slot) {
  for (const Involved& caller : callersOf(graph.job, lane, slot)) {
    for (const auto& [rank, wait, _] : graph.waitsOf[caller.rank]) {
      if (wait->lane == lane.id && wait->call.slot == slot && isFailedBarrier(*wait)) {
        Finding finding = describeMismatch(graph, lane, slot, false);
        finding.urgency = Urgency::Due;
        finding.awaitsMembers = false;
        finding.trigger = {.rank = rank, .wait = wait};
        return finding;
      }
    }
  }
  return std::nullopt;
}

// A mismatch that was warned of would hide later faults, so it counts again only if ranks hang.
bool isNews(const WaitGraph& graph, LaneId lane, uint64_t slot) {
  const auto told = graph.job.mismatchesTold.find(lane);
  const auto isStuckThere = [&](const Meeting& meeting) {
    return std::ranges::any_of(meeting.waiters, [&](const Waiter& each) {
      const Wait& wait = *each.wait;
      return wait.kind == WaitKind::Collective && wait.lane == lane && wait.call.slot == slot &&
             wait.hold != Hold::None &&
             (wait.counted >= graph.job[each.rank].snapshot.warnAfter || wait.isOverdue());
    });
  };
  return told == graph.job.mismatchesTold.end() || slot > told->second ||
         std::ranges::any_of(graph.meetings, isStuckThere);
}

// Within a host, NCCL finishes a transfer of a few bytes whatever its sizes. Torch 2.9's pipelines
// count on it: they connect by sending an int64 into a float32.
bool overflows(const Meeting& meeting, const Signature& send, const Signature& receive) {
  constexpr int64_t kWord = 8;
  const bool fitsOneWord = receive.bytes > 0 && send.bytes <= kWord;
  return send.bytes > receive.bytes && !(fitsOneWord && meeting.has(Trait::ComparesNothing));
}

std::optional<Finding> findShortBuffer(const WaitGraph& graph) {
  for (const Meeting& meeting : graph.meetings) {
    if (meeting.wait().kind != WaitKind::Transfer || !meeting.exact) {
      continue;
    }
    const auto& [rank, wait, _] = meeting.waiters.front();
    const bool sends = wait->call.signature.op == Op::Send;
    const Rank peer = wait->call.signature.peer;
    const Call* other = otherEndOf(graph.job[peer], rank, *wait);
    if (other == nullptr || meeting.lane->members.empty()) {
      continue;
    }
    Involved sender{.rank = rank, .role = Role::Caller, .call = &wait->call, .lane = wait->lane};
    Involved receiver{.rank = peer, .role = Role::Caller, .call = other, .lane = wait->lane};
    if (!sends) {
      std::swap(sender, receiver);
    }
    if (overflows(meeting, sender.call->signature, receiver.call->signature)) {
      return Finding{
          .cause = Cause::Mismatch,
          .variant = Variant::ShortBuffer,
          .urgency = Urgency::Proof,
          .key = mix(mix(wait->lane, sender.rank), other->slot),
          .tainted = meeting.has(Trait::ComparesNothing),
          .stuck = sender.rank < receiver.rank ? sender : receiver,
          .involved = {sender, receiver}};
    }
  }
  return std::nullopt;
}

// Finds calls that are matched by name, as in Horovod, and differ in size, dtype or reduce op.
// Calls with different names never meet, so they show as a deadlock.
std::optional<Finding> findNamedMismatch(const WaitGraph& graph) {
  for (const Meeting& meeting : graph.meetings) {
    const Wait& wait = meeting.wait();
    if (wait.kind != WaitKind::Named || !meeting.exact) {
      continue;
    }
    Callers callers;
    SlotCheck check;
    for (const Rank rank : meeting.lane->members.list()) {
      const LaneState* own = graph.job[rank].snapshot.lane(wait.lane);
      const TransferSequence* sequence = own != nullptr ? sameNameIn(*own, wait) : nullptr;
      if (sequence != nullptr && sequence->last.slot == wait.call.slot && !sequence->last.done) {
        callers.push_back(
            {.rank = rank, .role = Role::Caller, .call = &sequence->last, .lane = wait.lane});
        check.add(sequence->last, *own);
      }
    }
    if (check.differs) {
      Finding finding{
          .cause = Cause::Mismatch,
          .urgency = Urgency::Proof,
          .key = mix(mix(wait.lane, wait.tag), wait.call.slot),
          .tainted = true,
          .involved = callers};
      takeSides(callers, finding);
      return finding;
    }
  }
  return std::nullopt;
}

} // namespace

std::optional<Finding> findMismatch(const WaitGraph& graph) {
  std::unordered_map<LaneId, LaneCheck> lanes;
  std::vector<LaneId> failed;
  for (Rank rank = 0; rank < graph.job.size(); ++rank) {
    for (const LaneState& lane : graph.job[rank].snapshot.lanes) {
      if (lane.failed) {
        failed.push_back(lane.id);
      } else if (
          !lane.calls.empty() && lane.members.contains(rank) && graph.isComparable(lane.id)) {
        LaneCheck& check = lanes[lane.id];
        check.lane = &lane;
        for (const Call& call : lane.calls) {
          check.slots[call.slot].add(call, lane);
        }
      }
    }
  }
  for (const LaneId id : failed) {
    lanes.erase(id);
  }
  std::map<LaneId, const LaneCheck*> uneven;
  for (const auto& [id, check] : lanes) {
    const auto isUneven = [](auto& slot) {
      return slot.second.differs || slot.second.balance != 0;
    };
    if (std::ranges::any_of(check.slots, isUneven)) {
      uneven[id] = &check;
    }
  }
  for (const auto& [id, check] : uneven) {
    for (const auto& [slot, met] : check->slots) {
      if (met.givesUp && met.differs) {
        if (auto finding = describeFailedBarrier(graph, *check->lane, slot)) {
          return finding;
        }
        break; // After this barrier, the ranks' counts may no longer be comparable.
      }
      const bool unbalanced = met.callers == check->lane->members.size() && met.balance != 0;
      if ((met.differs || unbalanced) && isNews(graph, id, slot) &&
          !callersOf(graph.job, *check->lane, slot).empty()) {
        return describeMismatch(graph, *check->lane, slot, !met.differs);
      }
    }
  }
  std::optional<Finding> finding = findShortBuffer(graph);
  return finding ? std::move(finding) : findNamedMismatch(graph);
}

// A member that has finished a collective no longer lists it in its heartbeat. If the others are
// still in that call, the member's may have been different, so the coordinator should ask for it.
std::optional<Finding> findUncheckedCall(const WaitGraph& graph) {
  for (size_t at = 0; at < graph.meetings.size(); ++at) {
    const Meeting& meeting = graph.meetings[at];
    if (meeting.wait().kind != WaitKind::Collective || meeting.lane == nullptr || !meeting.exact ||
        !meeting.isUnderWay()) {
      continue;
    }
    const auto ageOf = [](const Waiter& each) { return each.wait->age; };
    const Millis age = ageOf(std::ranges::min(meeting.waiters, {}, ageOf));
    if (age < kSettleTime || age >= kLongSettleTime) {
      continue;
    }
    const uint64_t slot = meeting.wait().call.slot;
    const size_t inView = callersOf(graph.job, *meeting.lane, slot).size();
    if (inView + meeting.absent.size() < meeting.lane->members.size()) {
      Finding finding{
          .cause = Cause::Transport,
          .urgency = Urgency::Suspicion,
          .key = mix(meeting.lane->id, slot)};
      graph.involve({at}, finding);
      chooseStuckCall(finding);
      return finding;
    }
  }
  return std::nullopt;
}

} // namespace watchdog
