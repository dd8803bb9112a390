#include "core/coordinator/verdicts.h"

namespace watchdog {
namespace {

// An aborted NCCL kernel can release its peers' kernels with garbage, and such a peer goes on as if
// its call had succeeded. Returns the members of the failed NCCL groups, some of them repeatedly.
std::vector<Rank> exposedRanks(const Job& job, const std::vector<LaneId>& failed) {
  std::unordered_set<LaneId> unchecked(failed.begin(), failed.end());
  std::vector<Rank> exposed;
  for (const Member& member : job.members) {
    for (const LaneState& lane : member.snapshot.lanes) {
      if (lane.has(Trait::OrderedByStream) && !lane.members.empty() &&
          unchecked.erase(lane.id) > 0) {
        std::ranges::copy(lane.members.list(), std::back_inserter(exposed));
      }
    }
  }
  return exposed;
}

// Returns whether NCCL itself has raised in one of the failed groups. Its error reaches every
// member of that group, so no rank takes garbage for a result.
bool hasBackendFailed(const Job& job, const std::vector<LaneId>& failed) {
  return std::ranges::any_of(job.members, [&](const Member& member) {
    return std::ranges::any_of(member.snapshot.waits, [&](const Wait& wait) {
      const LaneState* lane = wait.error.empty() ? nullptr : member.snapshot.lane(wait.lane);
      return lane != nullptr && lane->has(Trait::OrderedByStream) &&
             std::ranges::count(failed, lane->id) > 0;
    });
  });
}

// A lost rank counts as dead if its connection has closed and any backend reports an error.
std::unordered_set<Rank> ranksTakenForDead(const Job& job, const Report& report) {
  const auto hasError = [](const Member& member) {
    return std::ranges::any_of(member.snapshot.waits, [](auto& it) { return !it.error.empty(); });
  };
  std::unordered_set<Rank> dead;
  if (report.cause == Cause::Lost && std::ranges::any_of(job.members, hasError)) {
    std::ranges::copy_if(report.suspects.list(), std::inserter(dead, dead.end()), [&](Rank rank) {
      return job[rank].presence == Presence::Closed;
    });
  }
  return dead;
}

bool cannotRaise(const Member& member) {
  const bool mayGoOn = !member.hasDeparted() && member.presence != Presence::Closed;
  return member.presence == Presence::Unknown || (mayGoOn && !member.snapshot.raises);
}

// A crashed rank runs on_hang too, because it still has its shard of the model. Its asynchronous
// checkpoint goes on as well, and the peers could not complete that after an NCCL abort.
bool savesAfterCrash(const Member& member, bool abortsNccl) {
  const Snapshot& snapshot = member.snapshot;
  return member.presence == Presence::Live && snapshot.life == Life::Crashed &&
         (snapshot.rescueTime > 0 || abortsNccl) && snapshot.gpuFault.empty();
}

} // namespace

Verdicts::Issued* Verdicts::find(uint64_t verdict) {
  const auto found =
      std::ranges::find(issued_, verdict, [](auto& each) { return each.verdict.id; });
  return found != issued_.end() ? &*found : nullptr;
}

bool Verdicts::hasFailed(const std::vector<LaneId>& lanes, uint64_t incident) const {
  return std::ranges::any_of(issued_, [&](const Issued& each) {
    return each.verdict.report.incident == incident &&
           std::ranges::includes(each.verdict.lanes, lanes);
  });
}

void Verdicts::remember(const Verdict& verdict, Millis now) {
  constexpr size_t kMostRemembered = 8;
  if (find(verdict.id) == nullptr) {
    issued_.push_back({.verdict = verdict, .at = now - verdict.age});
  }
  if (issued_.size() > kMostRemembered) {
    issued_.pop_front();
  }
}

void Verdicts::spread(Verdict verdict, Millis now) {
  const Job& job = roster_.job();
  const std::vector<Rank> exposed = exposedRanks(job, verdict.lanes);
  std::vector<Rank> awaited = job.ranksWhere([&](const Member& member) {
    return member.isActive() || savesAfterCrash(member, !exposed.empty());
  });
  Millis longestRescue = 0;
  for (const Rank rank : awaited) {
    longestRescue = std::max(longestRescue, job[rank].snapshot.rescueTime);
  }
  const bool hasFailed = hasBackendFailed(job, verdict.lanes);
  for (const Rank rank : exposed) {
    verdict.forbidsAbort |= !hasFailed && cannotRaise(job[rank]);
    if (job[rank].presence == Presence::Silent) {
      awaited.push_back(rank);
    }
  }
  const Millis patience =
      readyTimeOf(roster_.worldSize()) + longestRescue + (exposed.empty() ? 0 : kTimeToConfirm);
  verdict.releaseWithin = patience + kSelfReleaseMargin;
  verdict.printers = choosePrinters(verdict);
  remember(verdict, now);
  Issued& issued = issued_.back();
  issued.state = State::Spreading;
  issued.unready = {awaited.begin(), awaited.end()};
  issued.releaseAt = now + patience;
  issued.hasBackendFailed = hasFailed;
  issued.told = ranksTakenForDead(job, verdict.report);
  roster_.markFailed(verdict.lanes);
  send(verdict);
  depositWithLostRanks(issued);
}

// A rank that does not answer cannot report ready, so the verdict is left in its socket. If the
// rank is only frozen, it reads the verdict as soon as it wakes.
void Verdicts::depositWithLostRanks(Issued& issued) {
  for (const Rank rank : issued.verdict.report.suspects.list()) {
    if (issued.verdict.report.isLost(rank) && issued.unready.contains(rank) &&
        roster_.job()[rank].presence == Presence::Silent) {
      roster_.deposit(rank, issued.verdict);
    }
  }
}

void Verdicts::onDeposited(Rank rank, uint64_t verdict, bool hasArrived) {
  if (Issued* issued = find(verdict); issued != nullptr && issued->state == State::Spreading) {
    issued->unready.erase(rank);
    if (hasArrived) {
      issued->told.insert(rank);
    }
  }
}

void Verdicts::noteRelease(const VerdictStep& release) {
  if (Issued* issued = find(release.verdict)) {
    issued->state = State::Released;
    issued->verdict.forbidsAbort |= release.forbidsAbort;
  }
}

std::vector<Verdict> Verdicts::unreleased(Millis now) const {
  std::vector<Verdict> verdicts;
  for (const Issued& issued : issued_) {
    const Millis age = now - issued.at;
    if (issued.state != State::Released && age < issued.verdict.releaseWithin + kOneIncident) {
      verdicts.emplace_back(issued.verdict).age = std::max<Millis>(age, 1);
    }
  }
  return verdicts;
}

// We cannot tell which ranks have had the verdict, so all get it again and all must report ready.
void Verdicts::resume(const Verdict& verdict, Millis now) {
  remember(verdict, now);
  Issued& issued = *find(verdict.id);
  if (issued.state == State::Remembered) {
    const std::vector<Rank> all = RankSet::upTo(roster_.worldSize()).list();
    issued.state = State::Spreading;
    issued.unready = {all.begin(), all.end()};
    // The earlier coordinator's deadline is kept, because a rank that has had no release by then
    // goes on alone, and may not abort NCCL.
    issued.releaseAt = std::max(
        issued.at + issued.verdict.releaseWithin - kSelfReleaseMargin,
        now + readyTimeOf(roster_.worldSize()));
    issued.hasBackendFailed = hasBackendFailed(roster_.job(), verdict.lanes);
    issued.told = ranksTakenForDead(roster_.job(), verdict.report);
    issued.verdict.age = verdict.age;
    roster_.broadcast(issued.verdict);
    depositWithLostRanks(issued);
  }
}

// Thousands of groups may fail at once. A rank that has just reported its own groups is then told
// only of those, unless it is a successor and may have to pass the verdict on.
void Verdicts::send(const Verdict& verdict) {
  if (verdict.lanes.size() <= kMostLanesForAll) {
    roster_.broadcast(verdict);
    return;
  }
  const std::unordered_set<LaneId> failed(verdict.lanes.begin(), verdict.lanes.end());
  const Packet whole = encode(verdict);
  Verdict bare = verdict;
  bare.lanes.clear();
  const Packet withoutLanes = encode(bare);
  for (Rank rank = 0; rank < roster_.job().size(); ++rank) {
    const Member& member = roster_.job()[rank];
    std::vector<LaneId> own;
    for (const LaneState& lane : member.snapshot.lanes) {
      if (failed.contains(lane.id)) {
        own.push_back(lane.id);
      }
    }
    const bool needsAll = !member.isActive() || succession_.isSuccessor(rank);
    roster_.send(rank, needsAll ? whole : addLanes(withoutLanes, own));
  }
}

void Verdicts::onJoined(Rank rank, Millis now) {
  for (Issued& issued : issued_) {
    issued.verdict.age = now - issued.at;
    roster_.send(rank, issued.verdict);
    if (issued.state == State::Spreading) {
      issued.unready.insert(rank);
    } else if (issued.state == State::Released) {
      roster_.send(
          rank, VerdictStep{StepKind::Release, issued.verdict.id, issued.verdict.forbidsAbort});
      if (issued.isEnforced) {
        roster_.send(rank, VerdictStep{StepKind::Enforce, issued.verdict.id});
      }
    }
  }
}

void Verdicts::onStep(Rank rank, const VerdictStep& step, Millis now) {
  Issued* issued = find(step.verdict);
  if (issued == nullptr || issued->state != State::Spreading) {
    return;
  }
  if (step.kind == StepKind::Ready) {
    issued->unready.erase(rank);
    issued->told.insert(rank);
    issued->verdict.forbidsAbort |= step.forbidsAbort;
  } else if (step.kind == StepKind::Saving && now - issued->postponedAt >= kPostponementStep) {
    issued->postponedAt = now;
    // Our deadline stays before the one at which the ranks would raise without hearing from us.
    issued->releaseAt = std::max(issued->releaseAt, now + kPostponement - kPostponementStep);
    roster_.broadcast(VerdictStep{StepKind::Postpone, step.verdict});
  }
}

void Verdicts::onStatus(Rank rank, const Status& status, Millis now) {
  const Snapshot& snapshot = status.snapshot;
  const bool isEnding = snapshot.life == Life::Crashed || snapshot.life == Life::Exiting;
  Issued* issued = isEnding ? find(snapshot.verdict) : nullptr;
  if (issued != nullptr && snapshot.life == Life::Crashed && !issued->verdict.spared.empty()) {
    // If our error has ended this rank, the ranks that have not raised it yet must raise it too.
    const bool isItsDoing = issued->verdict.report.isErrorOf(snapshot.crash) ||
                            now - issued->at < kOneIncident + issued->verdict.releaseWithin;
    if (isItsDoing && !std::exchange(issued->isEnforced, true)) {
      roster_.broadcast(VerdictStep{StepKind::Enforce, snapshot.verdict});
    }
  }
  if (status.wantsReceipt && issued == nullptr) {
    roster_.send(rank, Receipt{});
  } else if (status.wantsReceipt) {
    issued->firstExitAt = std::min(issued->firstExitAt, now);
    issued->exiting.insert(rank);
  }
}

// A launcher kills all ranks when one exits. Exiting ranks are therefore held until the others have
// raised too, but for at most kExitPatience from when the first one asked.
bool Verdicts::mayExit(const Issued& issued, Millis now) const {
  const auto hasYetToRaise = [&](const Member& member) {
    const Rank rank = member.identity.rank;
    return member.isActive() && member.snapshot.life == Life::Running && member.snapshot.raises &&
           (issued.verdict.scope.contains(rank) || issued.verdict.spared.contains(rank));
  };
  return now - issued.firstExitAt >= kExitPatience ||
         std::ranges::none_of(roster_.job().members, hasYetToRaise);
}

// A closed connection does not prove that the rank has gone, as it may be about to reconnect.
bool Verdicts::isBeyondReach(Rank rank) const {
  const Member& member = roster_.job()[rank];
  return !roster_.isConnected(rank) &&
         (member.presence == Presence::Dead || member.presence == Presence::Closed ||
          member.snapshot.life == Life::Disabled);
}

bool Verdicts::abortReachesUntoldRank(const Issued& issued) const {
  const auto isUntold = [&](Rank rank) {
    return !issued.told.contains(rank) && !roster_.job()[rank].hasDeparted();
  };
  return !issued.hasBackendFailed &&
         std::ranges::any_of(exposedRanks(roster_.job(), issued.verdict.lanes), isUntold);
}

void Verdicts::tick(Millis now) {
  for (Issued& issued : issued_) {
    if (!issued.exiting.empty() && mayExit(issued, now)) {
      for (const Rank rank : std::exchange(issued.exiting, {})) {
        roster_.send(rank, Receipt{});
      }
    }
    if (issued.state != State::Spreading) {
      continue;
    }
    while (!issued.unready.empty() && isBeyondReach(*issued.unready.begin())) {
      issued.unready.erase(issued.unready.begin());
    }
    if (issued.unready.empty() || now >= issued.releaseAt) {
      issued.state = State::Released;
      issued.verdict.forbidsAbort |= abortReachesUntoldRank(issued);
      issued.told = {};
      roster_.broadcast(
          VerdictStep{StepKind::Release, issued.verdict.id, issued.verdict.forbidsAbort});
      // A rank ignores the order to raise until it has been told that all ranks are ready.
      if (issued.isEnforced) {
        roster_.broadcast(VerdictStep{StepKind::Enforce, issued.verdict.id});
      }
    }
  }
}

} // namespace watchdog
