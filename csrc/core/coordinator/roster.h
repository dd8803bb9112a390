#pragma once

#include <map>
#include <set>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "core/base/backoff.h"
#include "core/coordinator/messages.h"

namespace watchdog {

// A PeerId names one connection to the coordinator. A rank that connects again gets a new one.
using PeerId = uint64_t;

enum class ProbeResult : uint8_t { Accepted, Refused, Unreachable };

// The coordinator reaches the network only through this interface, so tests can replace it.
class Transport {
 public:
  virtual ~Transport() = default;
  virtual void send(PeerId peer, const Packet& packet) = 0;
  // Tries to connect to the rank, and reports the result to Roster::onProbed.
  virtual void probe(Rank rank, const Address& address) = 0;
  // Leaves the verdict on the rank's host, where even a frozen process finds it when it wakes.
  // Reports the result to Verdicts::onDeposited.
  virtual void deposit(const Identity& /*rank*/, const Verdict& /*verdict*/) {}
};

// Keeps each rank's connection, its latest snapshot, and its Presence: whether it is still there.
class Roster {
 public:
  Roster(Transport& transport, Identity self) : transport_(transport), self_(std::move(self)) {}

  Welcome::Outcome admit(PeerId peer, const Identity& identity, Millis now);
  // Returns the rank on that connection, or kNoRank for a second process that claims a taken rank.
  Rank onHeard(PeerId peer, Millis now);
  void onSnapshot(Rank rank, Snapshot snapshot);
  void onClosed(PeerId peer, Millis now);
  // The rank that forwarded this peer's messages has gone, so the peer will soon connect directly.
  void onCutOff(PeerId peer, Millis now);
  void onProbed(Rank rank, ProbeResult result, Millis now);
  void onDeathNotice(const DeathNotice& deathNotice);
  void markSilent(Rank rank);
  // Marks these groups as failed in the stored snapshots. An absent rank sends no new snapshot, so
  // its old one would otherwise get the same hang diagnosed again.
  void markFailed(const std::vector<LaneId>& lanes);
  void assignNeighbours();
  // Returns whether anything has changed that a diagnosis could see.
  bool tick(Millis now);

  // Returns whether a rank has joined, left or fallen silent since the standby ranks were told.
  bool hasNews() const {
    return hasNews_;
  }
  // Returns the ranks whose state has changed since the standby coordinators were last told.
  std::vector<Rank> takeNews() {
    hasNews_ = false;
    return std::exchange(news_, {});
  }
  Handover handoverOf(std::span<const Rank> ranks) const;
  void inherit(Handover handover);
  // Finds out which ranks are still there, when this rank has just become the coordinator.
  void takeOver(Millis now);
  // Returns whether some ranks may still be reconnecting, so that it is too early to judge them.
  bool isSettling(Millis now) const;

  void send(Rank rank, const Message& message) {
    send(rank, encode(message));
  }
  void send(Rank rank, const Packet& packet);
  void deposit(Rank rank, const Verdict& verdict) {
    transport_.deposit(job_[rank].identity, verdict);
  }
  void broadcast(const Message& message);
  bool isConnected(Rank rank) const;
  // Returns the id of the rank's connection. The rank must be connected.
  PeerId peerOf(Rank rank) const {
    return seats_[rank].peer.value_or(0);
  }
  // Drops disconnected ranks from `awaited`, but stops at the first connected one to stay cheap.
  // The set thus ends up empty exactly if none of its ranks is connected.
  void dropDisconnected(std::unordered_set<Rank>& awaited) const;
  bool hasAbsentees() const {
    return !absent_.empty();
  }

  std::vector<Rank> activeRanks() const;
  Rank lowestActive() const;
  // Returns the rank that logs for the job: the lowest active one whose GIL is not stuck.
  Rank logger() const;
  // Returns the lowest active rank with a webhook, or else this one. kNoRank means that none posts.
  Rank poster() const;
  const Identity& self() const {
    return self_;
  }
  Rank worldSize() const {
    return self_.worldSize;
  }
  void setMismatchesTold(std::map<LaneId, uint64_t> upTo) {
    job_.mismatchesTold = std::move(upTo);
  }
  const Job& job() const {
    return job_;
  }

 private:
  struct Seat {
    std::optional<PeerId> peer;
    bool known = false; // The rank has connected to this or to a previous coordinator.
    Millis heardAt = 0;
    Backoff probing;
    Rank neighbour = kNoRank;
    bool wasProbed = false; // We have tried to connect to the rank since we last heard from it.
    Millis unansweredSince = kNever;
  };

  Member& seat(const Identity& identity);
  bool hasStarted() const;
  Rank lowestActive(bool (*suits)(const Snapshot&), Rank fallback) const;
  void noteNews(Rank rank);
  void awaitReturn(Millis now);
  void probe(Rank rank, Millis now);
  void checkSilence(Rank rank, Millis now);
  void setPresence(Rank rank, Presence presence);

  Transport& transport_;
  const Identity self_;
  Job job_;
  std::vector<Seat> seats_;
  std::unordered_map<PeerId, Rank> ranks_;
  // We try to connect to each of these ranks at the given time, to see if it is alive.
  std::map<Rank, Millis> probes_;
  std::set<Rank> absent_;
  std::vector<Rank> news_;
  bool hasNews_ = false;
  bool changed_ = false;
  Millis settlingSince_ = 0;
  Millis settlesUntil_ = -kNever;
  Millis nextSilenceCheck_ = 0;
};

} // namespace watchdog
