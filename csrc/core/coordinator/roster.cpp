#include "core/coordinator/roster.h"

#include "core/base/process.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

bool hasLastWords(const Snapshot& snapshot) {
  return snapshot.life != Life::Running || !snapshot.gpuFault.empty();
}

bool isVisible(const Identity& identity, const Identity& self) {
  return identity.pidSpace == self.pidSpace;
}

// A rank counts as dead only if seen so on its host, as a firewall can refuse a connection too.
bool isSeenDead(const Member& member, const Identity& self) {
  if (!isVisible(member.identity, self)) {
    return member.death.isSeen;
  }
  const char state = readStat(cat("/proc/", member.identity.pid)).state;
  return state == 0 || state == 'Z';
}

// Only a rank on the same host can see that gdb or the like has stopped another.
bool isUnderTracer(const Member& member, const Identity& self) {
  return isVisible(member.identity, self) && isHeldByAttendedTracer(member.identity.pid);
}

} // namespace

Member& Roster::seat(const Identity& identity) {
  if (identity.rank >= job_.size()) {
    job_.members.resize(identity.rank + 1);
    seats_.resize(identity.rank + 1);
  }
  seats_[identity.rank].known = true;
  job_.members[identity.rank].identity = identity;
  return job_.members[identity.rank];
}

// Once the job is past init_process_group, a second claim to a rank comes from another job.
bool Roster::hasStarted() const {
  const Snapshot& own = job_[self_.rank].snapshot;
  return own.life != Life::Running || !own.lanes.empty();
}

Welcome::Outcome Roster::admit(PeerId peer, const Identity& identity, Millis now) {
  const Member& before = job_[identity.rank];
  const bool taken = identity.rank < job_.size() && seats_[identity.rank].known &&
                     before.identity.nonce != identity.nonce;
  // The process that holds this rank may have greeted us and not yet sent its first report.
  const bool holderIsNew = isConnected(identity.rank) && before.presence == Presence::Unknown &&
                           !hasLastWords(before.snapshot);
  const bool holderIsWaiting = (before.isActive() || holderIsNew) && before.snapshot.lanes.empty();
  if (((taken || identity.worldSize != worldSize()) && hasStarted()) ||
      (taken && !holderIsWaiting)) {
    return Welcome::Outcome::Stale;
  }
  changed_ = true;
  if (taken) {
    job_.members[identity.rank].twin = identity;
    ranks_[peer] = kNoRank;
    return Welcome::Outcome::Accepted;
  }
  Member& member = seat(identity);
  Seat& own = seats_[identity.rank];
  if (own.peer) {
    ranks_.erase(*own.peer);
  }
  own = {.peer = peer, .known = true, .heardAt = now};
  ranks_[peer] = identity.rank;
  probes_.erase(identity.rank);
  // A returning rank counts as silent until it reports, or its waits would seem to have ended.
  member.snapshot.waits.clear();
  if (member.presence == Presence::Live) {
    setPresence(identity.rank, Presence::Silent);
    awaitReturn(now);
  }
  noteNews(identity.rank);
  return Welcome::Outcome::Accepted;
}

void Roster::noteNews(Rank rank) {
  news_.push_back(rank);
  hasNews_ = true;
}

void Roster::setPresence(Rank rank, Presence presence) {
  Member& member = job_.members[rank];
  presence = member.snapshot.life == Life::Disabled ? Presence::Unknown : presence;
  if (member.presence == presence) {
    return;
  }
  changed_ = hasNews_ = true;
  member.presence = presence;
  member.absentFor = 0;
  if (presence == Presence::Live || presence == Presence::Unknown) {
    absent_.erase(rank);
  } else {
    absent_.insert(rank);
  }
}

Rank Roster::onHeard(PeerId peer, Millis now) {
  const auto found = ranks_.find(peer);
  if (found == ranks_.end() || found->second == kNoRank) {
    return kNoRank;
  }
  Seat& own = seats_[found->second];
  own.heardAt = now;
  own.wasProbed = false;
  own.unansweredSince = kNever;
  return found->second;
}

void Roster::onSnapshot(Rank rank, Snapshot snapshot) {
  Member& member = job_.members[rank];
  if (hasLastWords(snapshot) &&
      (snapshot.life != member.snapshot.life || snapshot.gpuFault != member.snapshot.gpuFault)) {
    noteNews(rank);
  }
  member.snapshot = std::move(snapshot);
  if (seats_[rank].peer) {
    setPresence(rank, Presence::Live);
  }
}

void Roster::markSilent(Rank rank) {
  if (job_[rank].presence == Presence::Live) {
    setPresence(rank, Presence::Silent);
  }
  job_.members[rank].snapshot.inDebugger = isUnderTracer(job_[rank], self_);
}

void Roster::onDeathNotice(const DeathNotice& deathNotice) {
  if (deathNotice.nonce != 0 && job_[deathNotice.rank].identity.nonce == deathNotice.nonce) {
    job_.members[deathNotice.rank].death = deathNotice.death;
    noteNews(deathNotice.rank);
    if (const auto probe = probes_.find(deathNotice.rank); probe != probes_.end()) {
      probe->second = 0;
    }
    if (!deathNotice.death.reportPath.empty()) {
      // Every rank is told that this death has a report. Otherwise it would write another as the
      // launcher kills the next rank.
      broadcast(Notice{.event = Event::Verdict, .logs = false});
    }
  }
}

void Roster::onClosed(PeerId peer, Millis now) {
  const Rank rank = onHeard(peer, now);
  ranks_.erase(peer);
  if (rank == kNoRank) {
    return;
  }
  seats_[rank].peer.reset();
  hasNews_ = true;
  setPresence(rank, job_[rank].snapshot.hasLeft() ? Presence::Dead : Presence::Silent);
  if (job_[rank].presence == Presence::Silent) {
    probes_[rank] = now;
    awaitReturn(now);
  }
}

// Puts off diagnoses by kTimeToReturn, since a rank whose connection was only reset is back in a
// moment. The total delay is limited, or a connection that keeps breaking would stop them for good.
void Roster::awaitReturn(Millis now) {
  settlingSince_ = now < settlesUntil_ ? settlingSince_ : now;
  if (now - settlingSince_ < silenceLimitOf(worldSize())) {
    settlesUntil_ = std::max(settlesUntil_, now + kTimeToReturn);
  }
}

void Roster::onCutOff(PeerId peer, Millis now) {
  const Rank rank = onHeard(peer, now);
  onClosed(peer, now);
  if (probes_.contains(rank)) {
    probes_[rank] = now + kTimeToReturn;
  }
}

void Roster::probe(Rank rank, Millis now) {
  Seat& own = seats_[rank];
  own.wasProbed = true;
  own.unansweredSince = std::min(own.unansweredSince, now);
  transport_.probe(rank, job_[rank].identity.address);
}

// Marks a rank as silent once it has been quiet for too long. A rank on another host is probed at
// half that time, so that we know by then whether its host answers.
void Roster::checkSilence(Rank rank, Millis now) {
  const Millis quietFor = now - seats_[rank].heardAt;
  if (quietFor > silenceLimitOf(worldSize())) {
    markSilent(rank);
  }
  if (quietFor > silenceLimitOf(worldSize()) / 2 && !seats_[rank].wasProbed &&
      !job_[rank].identity.interfaceName.empty() && job_[rank].identity.host != self_.host) {
    probe(rank, now);
  }
}

void Roster::onProbed(Rank rank, ProbeResult result, Millis now) {
  if (rank >= 0 && rank < job_.size() && seats_[rank].wasProbed) {
    Millis& since = seats_[rank].unansweredSince;
    since = result == ProbeResult::Unreachable ? std::min(since, now - kProbeTime) : kNever;
  }
  if (isConnected(rank) || !absent_.contains(rank)) {
    return;
  }
  if (isSeenDead(job_[rank], self_)) {
    seats_[rank].heardAt = now;
    setPresence(rank, Presence::Dead);
    return;
  }
  setPresence(rank, result == ProbeResult::Accepted ? Presence::Silent : Presence::Closed);
  job_.members[rank].snapshot.inDebugger = isUnderTracer(job_[rank], self_);
  probes_[rank] = now + seats_[rank].probing.grow(kProbeGaps);
}

void Roster::inherit(Handover handover) {
  for (Handover::Entry& entry : handover.entries) {
    if (!isConnected(entry.identity.rank)) {
      Member& member = seat(entry.identity);
      member.snapshot = std::move(entry.lastWords);
      if (entry.death.isSeen) {
        member.death = std::move(entry.death);
      }
    }
  }
}

void Roster::takeOver(Millis now) {
  settlingSince_ = now;
  for (Rank rank = 0; rank < job_.size(); ++rank) {
    if (!seats_[rank].known || seats_[rank].peer || rank == self_.rank) {
      continue;
    }
    settlesUntil_ = now + kTimeToReturn + reconnectTimeOf(worldSize());
    seats_[rank].heardAt = now;
    setPresence(rank, job_[rank].snapshot.hasLeft() ? Presence::Dead : Presence::Silent);
    if (job_[rank].presence == Presence::Silent) {
      // Most ranks are about to connect to us, so a large job waits before checking who is alive.
      probes_[rank] = now + (reconnectTimeOf(worldSize()) / 2);
    }
  }
}

bool Roster::isSettling(Millis now) const {
  const auto mayReturn = [&](Rank rank) { return job_[rank].presence == Presence::Silent; };
  return now < settlesUntil_ && std::ranges::any_of(absent_, mayReturn);
}

// The ranks of each host watch each other in a ring, so that a killed one is noticed at once.
void Roster::assignNeighbours() {
  std::unordered_map<uint64_t, std::vector<Rank>> byHost;
  for (Rank rank = 0; rank < job_.size(); ++rank) {
    const Member& member = job_[rank];
    if (member.isActive() && member.snapshot.life == Life::Running &&
        member.identity.lifeline >= 0) {
      byHost[member.identity.pidSpace].push_back(rank);
    }
  }
  for (const auto& [host, ranks] : byHost) {
    for (size_t at = 0; at < ranks.size() && ranks.size() > 1; ++at) {
      const Rank next = ranks[(at + 1) % ranks.size()];
      if (std::exchange(seats_[ranks[at]].neighbour, next) != next) {
        send(ranks[at], Neighbour{job_[next].identity});
      }
    }
  }
}

Handover Roster::handoverOf(std::span<const Rank> ranks) const {
  Handover handover;
  for (const Rank rank : ranks) {
    if (const Member& member = job_[rank]; seats_[rank].known) {
      const bool isEnding = hasLastWords(member.snapshot);
      handover.entries.push_back(
          {member.identity, isEnding ? member.snapshot : Snapshot{}, member.death});
    }
  }
  return handover;
}

bool Roster::tick(Millis now) {
  std::vector<Rank> due;
  std::erase_if(probes_, [&](const auto& probe) {
    if (probe.second <= now) {
      due.push_back(probe.first);
    }
    return probe.second <= now;
  });
  for (const Rank rank : due) {
    probe(rank, now);
  }
  if (now >= nextSilenceCheck_) {
    nextSilenceCheck_ = now + pulseOf(worldSize());
    for (Rank rank = 0; rank < job_.size(); ++rank) {
      if (isConnected(rank)) {
        checkSilence(rank, now);
      }
    }
  }
  for (const Rank rank : absent_) {
    job_.members[rank].absentFor = now - seats_[rank].heardAt;
    job_.members[rank].unansweredFor = std::max<Millis>(now - seats_[rank].unansweredSince, 0);
  }
  return std::exchange(changed_, false);
}

void Roster::send(Rank rank, const Packet& packet) {
  if (isConnected(rank)) {
    transport_.send(seats_[rank].peer.value_or(0), packet);
  }
}

// The ranks of a host are usually consecutive, so in this order their copies go in one bundle.
void Roster::broadcast(const Message& message) {
  const Packet packet = encode(message);
  size_t sent = 0;
  for (Rank rank = 0; rank < job_.size(); ++rank) {
    sent += isConnected(rank) ? 1 : 0;
    send(rank, packet);
  }
  // The remaining connections are those of second processes that claim a taken rank.
  for (auto each = ranks_.begin(); each != ranks_.end() && sent < ranks_.size(); ++each) {
    if (each->second == kNoRank) {
      ++sent;
      transport_.send(each->first, packet);
    }
  }
}

bool Roster::isConnected(Rank rank) const {
  return rank >= 0 && rank < job_.size() && seats_[rank].peer.has_value();
}

void Roster::dropDisconnected(std::unordered_set<Rank>& awaited) const {
  while (!awaited.empty() && !isConnected(*awaited.begin())) {
    awaited.erase(awaited.begin());
  }
}

void Roster::markFailed(const std::vector<LaneId>& lanes) {
  const std::unordered_set<LaneId> failed(lanes.begin(), lanes.end());
  for (Member& member : job_.members) {
    for (LaneState& lane : member.snapshot.lanes) {
      lane.failed = lane.failed || failed.contains(lane.id);
    }
  }
}

std::vector<Rank> Roster::activeRanks() const {
  return job_.ranksWhere([](const Member& member) { return member.isActive(); });
}

Rank Roster::lowestActive(bool (*suits)(const Snapshot&), Rank fallback) const {
  for (Rank rank = 0; rank < job_.size(); ++rank) {
    if (job_[rank].isActive() && suits(job_[rank].snapshot)) {
      return rank;
    }
  }
  return fallback;
}

Rank Roster::lowestActive() const {
  return lowestActive([](const Snapshot&) { return true; }, self_.rank);
}

Rank Roster::logger() const {
  const auto canTakeGil = [](const Snapshot& snapshot) {
    return std::ranges::count(snapshot.threads, Activity::KeepingGil, &ThreadState::activity) == 0;
  };
  return lowestActive(canTakeGil, lowestActive());
}

Rank Roster::poster() const {
  // While the store is down, each rank is alone. Rank 0 serves the store, so rank 1 reports that.
  if (ranks_.size() == 1 && self_.rank > 1 && !hasStarted()) {
    return kNoRank;
  }
  return lowestActive([](const Snapshot& each) { return each.hasWebhook; }, self_.rank);
}

} // namespace watchdog
