#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/model/snapshot.h"

namespace watchdog {

struct Address {
  std::string host; // This is a numeric IP address.
  uint16_t port = 0;
  bool operator==(const Address&) const = default;
  WATCHDOG_FIELDS(host, port)
};

// Identity says which process a rank is. It lasts as long as the rank's default process group.
struct Identity {
  Rank rank = 0;
  Rank worldSize = 1;
  uint64_t nonce = 0; // Each default process group that a process makes gets a new nonce.
  int32_t pid = 0;
  uint64_t pidSpace = 0;
  std::string host;
  Address address;
  std::string world; // This names a communicator outside the default group, or is empty.
  // In a communicator outside the default group, this is the process's rank in the default group.
  Rank defaultRank = kNoRank;
  Rank defaultSize = 0;
  int32_t lifeline = -1; // Through this descriptor, ranks on the same host see the rank die.
  std::string jobId;
  std::string interfaceName; // This network interface has `address`. It is empty for loopback.

  bool isValid() const {
    return rank >= 0 && rank < kMaxRanks && worldSize > 0 && worldSize <= kMaxRanks;
  }
  WATCHDOG_FIELDS(
      rank,
      worldSize,
      nonce,
      pid,
      pidSpace,
      host,
      address,
      world,
      defaultRank,
      defaultSize,
      lifeline,
      jobId,
      interfaceName)
};

enum class MemoryKill : uint8_t { None, InCgroup, OnHost, Last = OnHost };

// Death says how a rank was killed, as another rank on its host saw it.
struct Death {
  int32_t signal = 0; // This is 0 if the rank is not known to have died of a signal.
  MemoryKill memoryKill = MemoryKill::None;
  std::string reportPath; // This is set if the observing rank has already written a report.
  bool isPosted = false; // The observing rank has also posted its report to its webhook.
  bool isSeen = false; // The observing rank has seen the process end.
};

enum class Presence : uint8_t {
  Unknown, // The rank was never heard from, or its watchdog is off.
  Live,
  Silent, // The rank is connected, but has stopped sending heartbeats.
  Closed, // The rank's connection has ended, which alone does not prove that it is dead.
  Dead,
};

// Member is one rank, as the coordinator knows it.
struct Member {
  Identity identity;
  Presence presence = Presence::Unknown;
  Millis absentFor = 0;
  Snapshot snapshot; // This is the latest that the rank has sent.
  Shared<Identity> twin; // If set, this second process claims the same rank.
  Death death;
  // For this long, the rank's host has neither accepted nor refused our attempts to connect.
  Millis unansweredFor = 0;

  bool hasClosed(LaneId lane) const {
    const LaneState* own = snapshot.lane(lane);
    return own != nullptr && own->closed;
  }
  // Says whether the rank is known to make no further call.
  bool hasDeparted() const {
    return presence == Presence::Dead || (presence != Presence::Unknown && snapshot.hasLeft());
  }
  // Says whether a fault of the rank's GPU keeps it from ever ending another call in this group.
  bool hasLostGpuOf(const LaneState* lane) const {
    return !snapshot.gpuFault.empty() && lane != nullptr && lane->has(Trait::OrderedByStream);
  }
  // Says whether the rank is still running and answering, so that its snapshot is current.
  bool isActive() const {
    return presence == Presence::Live && !snapshot.hasLeft();
  }
};

// This is a global, as a child forked while a local static is initialized would hang on its lock.
inline const Member* const kUnknownMember = new Member;

// OfflineEvidence holds extra facts about a job that was rebuilt from dumps, logs or stacks. There
// every wait counts as overdue, and the ages of waits give only their order.
struct OfflineEvidence {
  RankSet silent; // These ranks left no dump or log, and are so few that they are suspects.
  RankSet deviceStopped; // These ranks list calls as unfinished that their peers have finished.
  RankSet overflowed; // Gloo ended these ranks, because a message was larger than their buffer.
  std::vector<std::string> notes; // These lines say what is unknown, and what to turn on.
};

// Job holds all that is known about the job. This is the only input of the diagnosis.
struct Job {
  std::vector<Member> members; // The index is the rank.
  // Each group's mismatches up to this slot were warned of, and are ignored unless a rank hangs.
  std::map<LaneId, uint64_t> mismatchesTold;
  std::optional<OfflineEvidence> offlineEvidence;

  const Member& operator[](Rank rank) const {
    return rank >= 0 && rank < size() ? members[rank] : *kUnknownMember;
  }
  Rank size() const {
    return static_cast<Rank>(members.size());
  }
  template <typename Test>
  std::vector<Rank> ranksWhere(const Test& test) const {
    std::vector<Rank> ranks;
    for (Rank rank = 0; rank < size(); ++rank) {
      if (test(members[rank])) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }
  // The world size exceeds size() while the highest ranks have not been heard from.
  Rank worldSize() const {
    Rank largest = size();
    for (const Member& member : members) {
      largest = std::max(largest, member.identity.worldSize);
    }
    return largest;
  }
  // Returns the name of the communicator that these ranks belong to, or "" for the default group.
  std::string world() const {
    const Member* known = findFirst(members, [](auto& each) { return each.identity.nonce != 0; });
    return known != nullptr ? known->identity.world : "";
  }
};

} // namespace watchdog
