#include "core/coordinator/succession.h"

#include <numeric>

namespace watchdog {

void Succession::tick(Millis now) {
  if (roster_.hasNews() && now >= nextUpdate_) {
    nextUpdate_ = now + successionGapOf(roster_.worldSize());
    choose();
    brief(roster_.takeNews());
    roster_.assignNeighbours();
  }
  if (now >= nextPulse_) {
    nextPulse_ = now + pulseOf(roster_.worldSize());
    roster_.broadcast(pulse());
  }
}

// Standby coordinators are spread over the ranks, and so the hosts. Each stays one for as long as
// it can, because briefing a new one means sending it an entry for every rank.
void Succession::choose() {
  constexpr Rank kMostSuccessors = 8;
  const Job& job = roster_.job();
  const auto canSucceed = [&](Rank rank) {
    return rank != roster_.self().rank && roster_.isConnected(rank) && job[rank].isActive();
  };
  const Rank stretch = (roster_.worldSize() + kMostSuccessors - 1) / kMostSuccessors;
  std::vector<Rank> chosen;
  std::set<Rank> coveredStretches;
  const auto consider = [&](Rank rank) {
    if (canSucceed(rank) && coveredStretches.insert(rank / stretch).second) {
      chosen.push_back(rank);
    }
  };
  std::ranges::for_each(successors_, consider);
  for (Rank rank = job.size() - 1; rank >= 0; --rank) {
    consider(rank);
  }
  // In a large job, only a change of the first standby coordinator is worth an early heartbeat.
  const bool keepsFirst = !chosen.empty() && !successors_.empty() && chosen[0] == successors_[0];
  if (chosen != successors_ && (!isLarge(roster_.worldSize()) || !keepsFirst)) {
    nextPulse_ = 0;
  }
  successors_ = std::move(chosen);
}

std::vector<Packet> Succession::handoversOf(std::span<const Rank> ranks) const {
  constexpr size_t kEntriesAtOnce = 512;
  std::vector<Packet> packets;
  for (size_t at = 0; at < ranks.size(); at += kEntriesAtOnce) {
    const auto part = ranks.subspan(at, std::min(kEntriesAtOnce, ranks.size() - at));
    packets.push_back(encode(roster_.handoverOf(part)));
  }
  return packets;
}

// A new or reconnected standby coordinator is told of every rank, and the others only of changes.
void Succession::brief(const std::vector<Rank>& news) {
  const std::vector<Packet> update = handoversOf(news);
  std::vector<Packet> everything;
  const std::set<PeerId> briefed = std::exchange(briefed_, {});
  for (const Rank successor : successors_) {
    const bool isNew = !briefed.contains(roster_.peerOf(successor));
    briefed_.insert(roster_.peerOf(successor));
    if (isNew && everything.empty()) {
      std::vector<Rank> all(roster_.job().size());
      std::iota(all.begin(), all.end(), 0);
      everything = handoversOf(all);
    }
    for (const Packet& packet : isNew ? everything : update) {
      roster_.send(successor, packet);
    }
  }
}

Pulse Succession::pulse() const {
  Pulse pulse{.sentAt = steadyMicros(), .clock = clock_};
  for (const Rank successor : successors_) {
    pulse.successors.push_back(roster_.job()[successor].identity.address);
  }
  return pulse;
}

void Succession::tell(const Handover& handover) {
  const Packet packet = encode(handover);
  for (const Rank successor : successors_) {
    roster_.send(successor, packet);
  }
}

} // namespace watchdog
