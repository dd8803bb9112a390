#include <algorithm>

#include "core/base/hash.h"
#include "core/causes/rules.h"

namespace watchdog {
namespace {

// Says whether the rank announced its exit, so that its last snapshot lists all its calls.
bool leftInOrder(const Member& member, const Meeting& meeting) {
  const bool gone = member.presence == Presence::Dead || meeting.hasError();
  return member.snapshot.hasLeft() || member.hasClosed(meeting.wait().lane) ||
         (member.snapshot.life == Life::Exiting && gone);
}

// Destroying a Gloo group only unregisters it. Whatever still holds the group, such as a DDP model,
// can go on making calls that we do not see. Once the group is freed, Gloo raises in the peers.
bool mayStillUseGroup(const Member& member, const Meeting& meeting) {
  const Life life = member.snapshot.life;
  const bool hasDestroyed = life == Life::Destroyed || member.hasClosed(meeting.wait().lane);
  return hasDestroyed && life != Life::Crashed && meeting.has(Trait::NoticesLostPeer) &&
         !meeting.has(Trait::Declared) && !meeting.isFromAnyRank() && !meeting.hasError();
}

// Python lets a crashed rank finish its asynchronous checkpoint. Gloo raises once the rank is gone.
bool mayStillSave(const Job& job, const Member& member, const Meeting& meeting) {
  const auto saves = [&](const Waiter& each) {
    return isOfBackgroundSave(job[each.rank], *each.wait);
  };
  return member.snapshot.life == Life::Crashed && member.presence == Presence::Live &&
         !meeting.hasError() && std::ranges::all_of(meeting.waiters, saves);
}

bool finishedItsPart(const Member& member, const Waiter& waiter) {
  const Wait& wait = *waiter.wait;
  const LaneState* own = member.snapshot.lane(wait.lane);
  if (own == nullptr) {
    return false;
  }
  if (wait.kind == WaitKind::Transfer || wait.kind == WaitKind::Named) {
    const TransferSequence* sequence = wait.kind == WaitKind::Named
                                           ? sameNameIn(*own, wait)
                                           : counterpartOf(member, waiter.rank, wait);
    return sequence != nullptr && sequence->last.done && sequence->last.slot >= wait.call.slot;
  }
  const Call* call = own->callAt(wait.call.slot);
  return call != nullptr && call->done;
}

// A send ends once the kernel has its data, which may then take any time to arrive. In a
// collective, the other members may also be passing that data on.
bool mayStillArrive(const Job& job, const Meeting& meeting, Rank sender) {
  const auto mayReceive = [&](const Waiter& each) {
    const LaneState* lane = job[each.rank].snapshot.lane(each.wait->lane);
    return each.wait->call.signature.op != Op::Send && lane != nullptr &&
           lane->traffic.mayDeliver.contains(sender);
  };
  return std::ranges::any_of(meeting.waiters, mayReceive) ||
         (meeting.wait().kind == WaitKind::Collective && quietTimeOf(job, meeting) < kGlooPatience);
}

// Flight Recorder's count may lack calls, such as those of a rank's exit hooks. A departed rank is
// therefore blamed only if the call stays unfinished long after all living members have made it.
bool hasOutlastedTheLiving(const Job& job, const Meeting& meeting) {
  const auto hasGone = [&](Rank rank) {
    return job[rank].hasDeparted() || job[rank].hasClosed(meeting.wait().lane);
  };
  const auto isOld = [](const Waiter& each) { return each.wait->age >= kGlooPatience; };
  const auto arrivedLongAgo = [&](Rank rank) {
    const LaneState* lane = job[rank].snapshot.lane(meeting.wait().lane);
    return hasGone(rank) || (lane != nullptr && lane->issuedAgo >= kGlooPatience);
  };
  if (!std::ranges::all_of(meeting.missing, hasGone) ||
      !std::ranges::all_of(meeting.waiters, isOld) || quietTimeOf(job, meeting) < kGlooPatience) {
    return false;
  }
  return std::ranges::all_of(meeting.lane->members.list(), arrivedLongAgo);
}

// Says whether the call could be waiting for a live rank, or for earlier work on its own GPU.
bool mayJustBeSlow(const Job& job, const Meeting& meeting) {
  const auto isLive = [&](Rank other) {
    return !job[other].hasDeparted() && !job[other].hasClosed(meeting.wait().lane) &&
           !job[other].hasLostGpuOf(meeting.lane);
  };
  return !meeting.unknown.empty() || !meeting.wait().started ||
         std::ranges::any_of(meeting.missing, isLive);
}

// Says whether the call cannot end without a rank whose GPU has failed. That GPU may have done its
// part before failing, if the call can end early on one rank or calls cannot be paired by number.
bool needsFailedGpu(const Job& job, const Meeting& meeting, bool missing) {
  const bool mayHaveDoneItsPart =
      !meeting.exact ||
      (!missing && (meeting.partial || meeting.wait().kind == WaitKind::Transfer));
  return !mayHaveDoneItsPart || (!mayJustBeSlow(job, meeting) && meeting.age() >= kDevicePatience);
}

bool isNeededThoughGone(const Job& job, const Meeting& meeting, Rank rank, bool missing) {
  const Member& member = job[rank];
  const Wait& wait = meeting.wait();
  const bool didItsPart = !missing && finishedItsPart(member, meeting.waiters.front());
  if (member.hasLostGpuOf(meeting.lane)) {
    return !(didItsPart && meeting.exact) && needsFailedGpu(job, meeting, missing);
  }
  if (mayStillUseGroup(member, meeting) || mayStillSave(job, member, meeting)) {
    return false;
  }
  if (missing && leftInOrder(member, meeting) && (meeting.exact || meeting.hasError())) {
    return true;
  }
  // In a receive from any rank, no count tells whether the departed rank has already sent.
  if (missing && meeting.isFromAnyRank() && leftInOrder(member, meeting) &&
      !mayStillArrive(job, meeting, rank) &&
      std::min(member.absentFor, meeting.age()) >= kGlooPatience) {
    return true;
  }
  const bool closed = member.presence == Presence::Dead || member.presence == Presence::Closed;
  if (closed && meeting.hasError()) {
    // If this rank finished its part and then left, another rank's departure caused the error.
    return !didItsPart || !member.snapshot.hasLeft();
  }
  if (member.presence != Presence::Dead || didItsPart ||
      (member.snapshot.hasLeft() && !meeting.exact)) {
    return false;
  }
  // A process whose Python has ended may still be waiting for its GPU, in torch's destructors.
  if (!missing && member.snapshot.life == Life::Finished && meeting.has(Trait::OrderedByStream)) {
    return false;
  }
  const bool mayHaveDoneItsPart = meeting.partial || wait.kind == WaitKind::Transfer;
  return !(mayHaveDoneItsPart && mayJustBeSlow(job, meeting)) &&
         !mayStillArrive(job, meeting, rank) &&
         std::min(member.absentFor, meeting.age()) >=
             (meeting.lacks(Trait::NoticesLostPeer) ? kDevicePatience : kGlooPatience);
}

std::vector<Rank> departedFrom(const Job& job, const Meeting& meeting) {
  const Wait& wait = meeting.wait();
  const bool unawaited = wait.kind == WaitKind::Transfer && wait.hold == Hold::None &&
                         wait.error.empty() && meeting.waiters.size() == 1;
  // Gloo silently drops a call that no thread waits for, once its peer has gone.
  const auto hasAbandoned = [&](const Waiter& each) {
    const Member& member = job[each.rank];
    return each.wait->hold == Hold::None && !meeting.lacks(Trait::NoticesLostPeer) &&
           (member.hasClosed(wait.lane) || member.snapshot.life == Life::Exiting);
  };
  std::vector<Rank> departed;
  const bool mayYetEnd =
      meeting.has(Trait::Polled) && !meeting.hasError() && !hasOutlastedTheLiving(job, meeting);
  if (wait.kind == WaitKind::Destroy || unawaited || mayYetEnd ||
      std::ranges::all_of(meeting.waiters, hasAbandoned)) {
    return departed;
  }
  for (const Rank rank : meeting.missing) {
    if (isNeededThoughGone(job, meeting, rank, true)) {
      departed.push_back(rank);
    }
  }
  if (meeting.isFromAnyRank()) {
    const bool nobodyLeft = departed.size() == meeting.missing.size() && meeting.unknown.empty();
    return nobodyLeft ? departed : std::vector<Rank>{};
  }
  for (const Rank rank : meeting.absent) {
    if (isNeededThoughGone(job, meeting, rank, false)) {
      departed.push_back(rank);
    }
  }
  return departed;
}

// Scores how abruptly a rank left. The most abrupt is blamed, as the rest likely left in response.
int abruptness(const Member& member, LaneId lane) {
  if (member.snapshot.verdict != 0) {
    return 0;
  }
  // A failed GPU comes first, because the launcher or NCCL ends the other ranks in response to it.
  if (!member.snapshot.gpuFault.empty()) {
    return 4;
  }
  const Cause cause = causeOfLeaving(member, lane);
  return cause == Cause::Finished ? 1 : 2 + int{cause == Cause::Lost};
}

// Torchrun ends the other ranks on a killed rank's host, so that rank is the real suspect.
void blameTheKilled(const Job& job, std::map<Rank, LaneId>& suspects) {
  std::map<uint64_t, std::vector<Rank>> killedByHost;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    if (!job[rank].death.reportPath.empty()) {
      killedByHost[job[rank].identity.pidSpace].push_back(rank);
    }
  }
  for (const auto& [suspect, lane] : std::exchange(suspects, {})) {
    const auto killed = killedByHost.find(job[suspect].identity.pidSpace);
    const bool isEcho = killed != killedByHost.end() && job[suspect].death.signal == 0;
    for (const Rank rank : isEcho ? killed->second : std::vector{suspect}) {
      suspects.emplace(rank, lane);
    }
  }
}

} // namespace

Cause causeOfLeaving(const Member& member, LaneId lane) {
  if (member.snapshot.seemsCrashed() || !member.snapshot.gpuFault.empty()) {
    return Cause::Crashed;
  }
  const bool saidSo = member.snapshot.life != Life::Running || member.hasClosed(lane);
  return saidSo ? Cause::Finished : Cause::Lost;
}

std::optional<Finding> findDeparture(const WaitGraph& graph) {
  std::vector<std::vector<Rank>> departed;
  int most = -1;
  Finding finding{.urgency = Urgency::Proof};
  for (const Meeting& meeting : graph.meetings) {
    departed.push_back(departedFrom(graph.job, meeting));
    for (const Rank rank : departed.back()) {
      if (const int own = abruptness(graph.job[rank], meeting.wait().lane); own > most) {
        most = own;
        finding.cause = causeOfLeaving(graph.job[rank], meeting.wait().lane);
      }
    }
  }
  if (most < 0) {
    return std::nullopt;
  }
  std::map<Rank, LaneId> suspects;
  for (size_t at = 0; at < departed.size(); ++at) {
    const LaneId lane = graph.meetings[at].wait().lane;
    bool needsSuspect = false;
    for (const Rank rank : departed[at]) {
      if (abruptness(graph.job[rank], lane) == most) {
        suspects.emplace(rank, lane);
        needsSuspect = true;
      }
    }
    if (needsSuspect) {
      graph.involve({at}, finding);
    }
  }
  if (finding.cause == Cause::Lost) {
    blameTheKilled(graph.job, suspects);
  }
  for (const auto& [rank, lane] : suspects) {
    finding.suspects.push_back(rank);
    finding.involved.push_back({.rank = rank, .role = Role::Missing, .lane = lane});
  }
  finding.key = mix(static_cast<uint64_t>(finding.cause), suspects.begin()->first);
  chooseStuckCall(finding);
  return finding;
}

} // namespace watchdog
