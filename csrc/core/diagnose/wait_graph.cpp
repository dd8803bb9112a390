#include "core/diagnose/wait_graph.h"

#include <algorithm>

#include "core/base/hash.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

enum class Arrival : uint8_t { Arrived, Missing, Unknown };

Arrival arrivalIf(bool arrived) {
  return arrived ? Arrival::Arrived : Arrival::Missing;
}

Arrival arrivalAtGroup(const Snapshot& snapshot, const Wait& wait) {
  const auto same = [&](const auto& each) {
    return each.name == wait.name && each.members == wait.members;
  };
  if (wait.splits && !snapshot.countsSplits) {
    return Arrival::Unknown;
  }
  if (std::ranges::any_of(snapshot.waits, same) || std::ranges::any_of(snapshot.formed, same)) {
    return Arrival::Arrived;
  }
  return snapshot.forgotten.mayHold(FormedGroup::keyOf(wait.name, wait.members)) ? Arrival::Unknown
                                                                                 : Arrival::Missing;
}

// If sends were not all counted, only a matching receive in progress proves that a peer arrived.
bool isReceiving(const Member& peer, const Waiter& sender) {
  const Wait& send = *sender.wait;
  const auto fits = [&](const Wait& each) {
    const Signature& call = each.call.signature;
    return each.lane == send.lane && each.tag == send.tag && call.op == Op::Recv &&
           (call.peer == kNoRank || call.peer == sender.rank);
  };
  return send.call.signature.op == Op::Send && peer.isActive() &&
         std::ranges::any_of(peer.snapshot.waits, fits);
}

// Tells whether a member has arrived at a call that is matched by name, as in Horovod. If we missed
// some of its calls, it counts only while it is in that call. A member in join() answers any call.
Arrival arrivalByName(const LaneState& lane, Meeting& meeting) {
  const Wait& wait = meeting.wait();
  const TransferSequence* join = lane.sequence(Op::Join, kNoRank, 0);
  const bool joins = wait.call.signature.op == Op::Join;
  if (!joins && join != nullptr && !join->last.done) {
    return Arrival::Arrived;
  }
  meeting.exact = meeting.exact && lane.sequencesExact;
  const TransferSequence* own = sameNameIn(lane, wait);
  return arrivalIf(
      own != nullptr && (meeting.exact ? own->last.slot >= wait.call.slot : !own->last.done));
}

Arrival arrivalOf(const Member& member, Meeting& meeting) {
  const Snapshot& snapshot = member.snapshot;
  const Wait& wait = meeting.wait();
  if (wait.kind == WaitKind::Init && wait.lane == 0) {
    return Arrival::Arrived; // We hear from a rank only once it has entered init_process_group.
  }
  if (wait.kind == WaitKind::NewGroup && wait.lane == 0) {
    return arrivalAtGroup(snapshot, wait);
  }
  const LaneState* lane = snapshot.lane(wait.lane);
  if (lane == nullptr && meeting.has(Trait::Polled) && !member.isActive() && !snapshot.hasLeft()) {
    return Arrival::Missing; // A new coordinator has no snapshot of the old one, which has died.
  }
  if (lane == nullptr) {
    // The member has yet to make the group, unless it may have done so before enable(), under
    // another adapter, or so long ago that it no longer lists it.
    return snapshot.late || meeting.has(Trait::Polled) || snapshot.forgotten.mayHold(wait.lane) ||
                   wait.kind == WaitKind::Destroy
               ? Arrival::Unknown
               : Arrival::Missing;
  }
  if (wait.kind == WaitKind::Transfer) {
    meeting.exact = meeting.exact && lane->sequencesExact;
    if (!meeting.exact) {
      return arrivalIf(isReceiving(member, meeting.waiters.front()));
    }
    const TransferSequence* sequence = counterpartOf(member, meeting.waiters.front().rank, wait);
    return arrivalIf(sequence != nullptr && sequence->last.slot >= wait.call.slot);
  }
  if (wait.kind == WaitKind::Named) {
    return arrivalByName(*lane, meeting);
  }
  if (wait.kind == WaitKind::Destroy) {
    return arrivalIf(lane->closed || snapshot.hasLeft());
  }
  const auto isOnLane = [&](const Wait& each) {
    return each.kind == WaitKind::Collective && each.lane == wait.lane;
  };
  return arrivalIf(
      meeting.exact ? lane->issued >= wait.call.slot
                    : std::ranges::any_of(snapshot.waits, isOnLane));
}

// Says whether the call may end on some ranks before all have made it. A broadcast needs only a
// path to its root, and a small send on NCCL only a buffer.
bool mayEndEarly(const Meeting& meeting) {
  const Signature& call = meeting.wait().call.signature;
  if (meeting.wait().kind == WaitKind::Transfer) {
    const auto sends = [](const Waiter& each) { return each.wait->call.signature.op == Op::Send; };
    return meeting.has(Trait::BuffersSends) && std::ranges::any_of(meeting.waiters, sends);
  }
  if (meeting.wait().kind == WaitKind::Named) {
    return true; // We know too little about the libraries that match calls by name.
  }
  if (meeting.wait().kind != WaitKind::Collective || meeting.wait().connecting) {
    // new_group may not block on NCCL, or on Gloo with lazy connections.
    return meeting.wait().kind == WaitKind::NewGroup;
  }
  const bool empty = call.bytes == 0 && call.op != Op::Barrier;
  return isRooted(call.op) || empty ||
         (call.op == Op::AllToAll && meeting.has(Trait::BuffersSends));
}

bool isFirm(const Job& job, const Meeting& meeting) {
  const Wait& first = meeting.wait();
  const bool lacksRoot = first.kind == WaitKind::Collective && isRooted(first.call.signature.op) &&
                         std::ranges::binary_search(meeting.missing, first.call.signature.peer);
  const bool needsTime = meeting.partial && !lacksRoot;
  const bool mayBeMoving = needsTime && quietTimeOf(job, meeting) < kSettleTime;
  if (!meeting.exact || first.kind == WaitKind::Destroy || mayBeMoving) {
    return false;
  }
  const Millis settle = first.kind == WaitKind::NewGroup ? kSettleTime / 2 : kSettleTime;
  return std::ranges::all_of(meeting.waiters, [&](const Waiter& each) {
    const Wait& wait = *each.wait;
    const bool settled = wait.age >= settle && (wait.started || wait.behind != 0);
    return !wait.call.signature.timed && wait.error.empty() && (settled || !needsTime);
  });
}

} // namespace

bool Meeting::hasError() const {
  return std::ranges::any_of(waiters, [](const Waiter& each) { return !each.wait->error.empty(); });
}

Millis Meeting::age() const {
  const auto ageOf = [](const Waiter& each) { return each.wait->age; };
  return ageOf(std::ranges::max(waiters, {}, ageOf));
}

Millis quietTimeOf(const Job& job, const Meeting& meeting) {
  Millis least = kNever;
  for (const Waiter& each : meeting.waiters) {
    const LaneState* lane = job[each.rank].snapshot.lane(each.wait->lane);
    least = std::min(least, lane != nullptr ? lane->traffic.quietFor : kNever);
  }
  return least;
}

bool isOfBackgroundSave(const Member& member, const Wait& wait) {
  const auto saves = [](const Frame& frame) {
    return contains(frame.file, "/torch/distributed/checkpoint/");
  };
  const LaneState* lane = member.snapshot.lane(wait.lane);
  const ThreadState* thread = member.snapshot.thread(wait.call.thread);
  return lane != nullptr && lane->has(Trait::NoticesLostPeer) && thread != nullptr &&
         !thread->main &&
         (std::ranges::any_of(thread->stack, saves) ||
          std::ranges::any_of(member.snapshot.site(wait.call.site), saves));
}

WaitGraph::WaitGraph(const Job& diagnosed)
    : job(diagnosed),
      waitsOf(job.members.size()),
      comparable_(comparableLanes(job)),
      doubtsNumbers_(mayNumberDifferently(job)),
      neededBy_(job.members.size()) {
  // In a pipeline, nearly every rank waits in a call of its own.
  meetings.reserve(job.members.size());
  byKey_.reserve(job.members.size());
  for (Rank rank = 0; rank < job.size(); ++rank) {
    if (job[rank].isActive()) {
      for (const Wait& wait : job[rank].snapshot.waits) {
        gather(rank, wait);
      }
    }
  }
  byKey_ = decltype(byKey_)();
  const auto crowded = sendersOfCrowdedReceives();
  for (size_t at = 0; at < meetings.size(); ++at) {
    Meeting& meeting = meetings[at];
    const auto senders = crowded.find(at);
    findMissing(meeting, senders != crowded.end() ? &senders->second : nullptr);
    meeting.partial = mayEndEarly(meeting);
    meeting.firm = isFirm(job, meeting);
  }
  dropEnded();
  link();
}

void WaitGraph::gather(Rank rank, const Wait& wait) {
  if (wait.isOwnAffair()) {
    return;
  }
  const LaneState* lane = job[rank].snapshot.lane(wait.lane);
  if (job[rank].hasLostGpuOf(lane)) {
    return;
  }
  const Signature& call = wait.call.signature;
  bool exact = true;
  uint64_t key = mix(static_cast<uint64_t>(wait.kind), wait.lane);
  if (wait.kind == WaitKind::Transfer) {
    exact = lane != nullptr && lane->sequencesExact && call.peer != kNoRank &&
            !(lane->numbered && doubtsNumbers_);
    const auto [from, to] =
        call.op == Op::Send ? std::pair(rank, call.peer) : std::pair(call.peer, rank);
    key = mix(mix(mix(mix(key, from), to), wait.tag), wait.call.slot);
  } else if (wait.kind == WaitKind::Collective || wait.kind == WaitKind::Fence) {
    exact = isComparable(wait.lane);
    key = mix(key, exact ? wait.call.slot : 0);
  } else if (wait.kind == WaitKind::Named) {
    exact = lane != nullptr && lane->sequencesExact;
    key =
        mix(mix(mix(mix(key, static_cast<uint64_t>(call.op)), call.peer), wait.tag),
            exact ? wait.call.slot : 0);
  } else if (wait.kind == WaitKind::NewGroup) {
    key = mix(mixText(key, wait.name), wait.members.hash());
  }
  const auto [found, isNew] = byKey_.try_emplace(key, meetings.size());
  if (isNew) {
    meetings.emplace_back().lane = lane;
  }
  Meeting& meeting = meetings[found->second];
  meeting.exact = meeting.exact && exact;
  meeting.waiters.push_back({rank, &wait, found->second});
  waitsOf[rank].push_back(meeting.waiters.back());
}

// Any member may answer a receive from any rank, so n such receives would need n * n edges. Where
// many ranks are blocked in one, each gets an edge only to the next of them, and the first also to
// all other members. Every receive still reaches every member through that ring.
std::unordered_map<size_t, std::vector<Rank>> WaitGraph::sendersOfCrowdedReceives() const {
  constexpr size_t kCrowd = 64;
  std::map<LaneId, std::map<Rank, std::vector<size_t>>> receives;
  for (size_t at = 0; at < meetings.size(); ++at) {
    const Meeting& meeting = meetings[at];
    if (meeting.isFromAnyRank() && meeting.lane != nullptr && meeting.wait().hold != Hold::None) {
      receives[meeting.lane->id][meeting.waiters.front().rank].push_back(at);
    }
  }
  std::unordered_map<size_t, std::vector<Rank>> senders;
  for (const auto& [lane, byRank] : receives) {
    for (auto own = byRank.begin(); own != byRank.end() && byRank.size() > kCrowd; ++own) {
      const Rank next = (std::next(own) != byRank.end() ? std::next(own) : byRank.begin())->first;
      std::vector<Rank> ranks{next};
      if (own == byRank.begin()) {
        ranks = meetings[own->second.front()].lane->members.list();
        std::erase_if(
            ranks, [&, &all = byRank](Rank rank) { return rank != next && all.contains(rank); });
      }
      for (const size_t at : own->second) {
        senders[at] = ranks;
      }
    }
  }
  return senders;
}

void WaitGraph::findMissing(Meeting& meeting, const std::vector<Rank>* senders) const {
  const Wait& wait = meeting.wait();
  const RankSet& members = meeting.members();
  if (members.empty()) {
    return;
  }
  const bool isPair = wait.kind == WaitKind::Transfer && !meeting.isFromAnyRank();
  auto waiter = meeting.waiters.begin();
  for (const Rank rank : isPair               ? std::vector{wait.call.signature.peer}
                         : senders != nullptr ? *senders
                                              : members.list()) {
    while (waiter != meeting.waiters.end() && waiter->rank < rank) {
      ++waiter;
    }
    if (waiter != meeting.waiters.end() && waiter->rank == rank) {
      continue;
    }
    const Member& member = job[rank];
    const bool isUnknown =
        member.presence == Presence::Unknown || (doubtsNumbers_ && meeting.lane != nullptr &&
                                                 meeting.lane->numbered && !member.hasDeparted());
    const Arrival arrival = isUnknown ? Arrival::Unknown : arrivalOf(member, meeting);
    if (arrival == Arrival::Unknown) {
      meeting.unknown.push_back(rank);
    } else if (arrival == Arrival::Missing) {
      meeting.missing.push_back(rank);
    } else if (!member.isActive() || member.hasLostGpuOf(meeting.lane)) {
      meeting.absent.push_back(rank);
    }
  }
}

// Drops calls whose end we cannot observe, once all members have made them and no thread waits.
void WaitGraph::dropEnded() {
  const auto isBlocked = [](const Waiter& each) { return each.wait->hold != Hold::None; };
  const auto hasEnded = [&](const Meeting& each) {
    return each.has(Trait::HidesEnds) && (each.missing.empty() || !each.exact) &&
           std::ranges::none_of(each.waiters, isBlocked);
  };
  if (std::erase_if(meetings, hasEnded) == 0) {
    return;
  }
  waitsOf.assign(waitsOf.size(), {});
  for (size_t at = 0; at < meetings.size(); ++at) {
    for (Waiter& waiter : meetings[at].waiters) {
      waiter.meeting = at;
      waitsOf[waiter.rank].push_back(waiter);
    }
  }
}

void WaitGraph::link() {
  followers_.resize(meetings.size());
  std::map<std::pair<LaneId, uint64_t>, size_t> inSlotOrder;
  for (size_t at = 0; at < meetings.size(); ++at) {
    Meeting& meeting = meetings[at];
    for (const Rank rank : meeting.missing) {
      neededBy_[rank].push_back(at);
    }
    for (const Waiter& waiter : meeting.waiters) {
      for (const Waiter& other : waitsOf[waiter.rank]) {
        if (other.wait->id == waiter.wait->behind && other.meeting != at) {
          meeting.behind.push_back(other.meeting);
        }
      }
    }
    if (meeting.wait().kind == WaitKind::Collective) {
      inSlotOrder[{meeting.wait().lane, meeting.wait().call.slot}] = at;
    }
  }
  std::optional<size_t> before;
  for (const auto& [place, at] : inSlotOrder) {
    if (before && meetings[*before].wait().lane == place.first) {
      meetings[at].previous = before;
      followers_[*before].push_back(at);
      // NCCL runs a group's calls in order, so each waits for the last. Gloo runs two at a time.
      if (meetings[at].has(Trait::OrderedByStream)) {
        meetings[at].behind.push_back(*before);
      }
    }
    before = at;
  }
  for (size_t at = 0; at < meetings.size(); ++at) {
    auto& behind = meetings[at].behind;
    std::ranges::sort(behind);
    behind.erase(std::unique(behind.begin(), behind.end()), behind.end());
    for (const size_t earlier : behind) {
      followers_[earlier].push_back(at);
    }
  }
}

std::vector<size_t> WaitGraph::upstream(std::vector<Rank> ranks, std::vector<size_t> from) const {
  std::vector<bool> rankSeen(job.members.size());
  std::vector<bool> meetingSeen(meetings.size());
  std::vector<size_t> reached;
  while (!ranks.empty() || !from.empty()) {
    if (!ranks.empty()) {
      const Rank rank = ranks.back();
      ranks.pop_back();
      if (rank < job.size() && !rankSeen[rank]) {
        rankSeen[rank] = true;
        // A receive from any rank does not depend on this one, because another can answer it.
        std::ranges::copy_if(neededBy_[rank], std::back_inserter(from), [&](size_t at) {
          return !meetings[at].isFromAnyRank();
        });
      }
      continue;
    }
    const size_t at = from.back();
    from.pop_back();
    if (!meetingSeen[at]) {
      meetingSeen[at] = true;
      reached.push_back(at);
      from.insert(from.end(), followers_[at].begin(), followers_[at].end());
      for (const Waiter& waiter : meetings[at].waiters) {
        if (waiter.wait->hold != Hold::None) {
          ranks.push_back(waiter.rank);
        }
      }
    }
  }
  return reached;
}

void WaitGraph::involve(const std::vector<size_t>& indexes, Finding& finding) const {
  size_t count = finding.involved.size();
  for (const size_t at : indexes) {
    count += meetings[at].waiters.size();
  }
  if (count > finding.involved.capacity()) {
    finding.involved.reserve(2 * count);
  }
  for (const size_t at : indexes) {
    const Meeting& met = meetings[at];
    const auto waitsFor =
        std::make_shared<const RankSet>(met.missing.empty() ? met.unknown : met.missing);
    // A host that runs ahead of its GPU reports its latest call. The call that is stuck is the
    // first one that the missing rank has not made.
    const LaneState* behind = met.has(Trait::HidesEnds) && !met.missing.empty()
                                  ? job[met.missing.front()].snapshot.lane(met.lane->id)
                                  : nullptr;
    for (const auto& [rank, wait, _] : met.waiters) {
      const LaneState* own = behind != nullptr ? job[rank].snapshot.lane(wait->lane) : nullptr;
      const Call* first = own != nullptr ? own->callAt(behind->issued + 1) : nullptr;
      finding.involved.push_back(
          {rank, Role::Waiter, wait, first != nullptr ? first : &wait->call, wait->lane, waitsFor});
    }
  }
}

} // namespace watchdog
