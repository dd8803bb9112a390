#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/causes/crossings.h"
#include "core/model/job.h"
#include "core/model/report.h"
#include "core/model/vote.h"

namespace watchdog {

// Raise this with any change to the members of a struct that is sent, or to their order.
// A cause is sent as the number of its row, so a new row makes a new version by itself.
constexpr uint32_t kProtocolVersion = 1300 + kCauses.size();

// A large job reports less eagerly, which adds a little latency and saves the coordinator's time.
inline bool isLarge(Rank worldSize) {
  return worldSize > 256;
}

// In a job this large, the ranks of a host reach the coordinator through one of them, their hub.
inline bool usesHubs(Rank worldSize) {
  return worldSize > 2048;
}

// A Token is a random secret that a rank must send to connect to its job's other watchdogs.
struct Token {
  uint64_t high = 0;
  uint64_t low = 0;

  bool matches(const Token& other) const {
    return ((high ^ other.high) | (low ^ other.low)) == 0; // This takes constant time.
  }
};

// ---- From a rank to the coordinator.

// A rank introduces itself with this, the first message on a connection.
struct Hello {
  enum class Route : uint8_t {
    Any,
    Direct, // The sender's hub has failed, so it must not be sent to a hub again.
    ThroughHub, // The sender asks the receiver to forward its messages.
    Deposit, // The coordinator connects only to leave a verdict with a rank that does not answer.
    Last = Deposit,
  };
  uint32_t version = kProtocolVersion;
  Token token;
  Identity identity;
  Route route = Route::Any;
};

// A rank sends its state as a heartbeat, or to answer the coordinator's request for it.
struct Status {
  uint64_t inquiry = 0; // This is the id of the inquiry that it answers, or 0.
  bool wantsReceipt = false;
  bool wantsComparison = false; // The rank is about to leave, and waits for LastCallsCompared.
  Snapshot snapshot;
  std::vector<Digest> digests;
  bool isUnusual = false; // A wait has just outlasted those that this rank has had lately.
  // This is the rank's estimate of the coordinator's clock, or kNotYet if it needs or has none.
  Micros sentAt = kNotYet;

  bool isValid() const {
    return isMoment(sentAt);
  }
};

struct Query {
  uint64_t id = 0;
  bool withStacks = true;
  bool withTimelines = false;
};

// A rank has seen another process of its host die. It sends this on a connection of its own to the
// coordinator and to each standby rank, because any of those may be the next to die.
struct DeathNotice {
  uint32_t version = kProtocolVersion;
  Token token;
  Rank rank = 0;
  uint64_t nonce = 0;
  Death death;
};

// ---- From the coordinator to a rank.

struct Welcome {
  enum class Outcome : uint8_t {
    Accepted,
    Stale, // This channel belongs to an earlier run of the job.
    Standby, // The sender does not coordinate. `coordinator` says who does, if it knows.
    UseHub, // The rank must connect through the rank of its host at `coordinator`.
    Last = UseHub,
  };
  Outcome outcome = Outcome::Accepted;
  Address coordinator;
};

// A Pulse is the coordinator's heartbeat, and lists in order who takes over if it dies.
struct Pulse {
  std::vector<Address> successors;
  Micros sentAt = 0;
  uint64_t clock = 0; // This is the coordinator's steadyClockId().

  bool isValid() const {
    return isMoment(sentAt);
  }
};

// Coordinators pass on the latest warning, so that a wait and its end are each posted only once.
struct Warned {
  Rank rank = kNoRank;
  WaitId wait = 0; // The warning is of this wait. With 0, no end of the trouble is announced.
  uint64_t key = 0;
  bool proof = false;
  // The wait began at this time. On the wire, this and `next` are relative to the time of sending.
  Millis began = 0;
  Millis next = 0; // The warning may be repeated from this time on.
  uint64_t failedWaits = 0; // A rise in the rank's count above this means that the wait failed.
  bool hasFailed = false;
  bool isPosted = false;
  bool hasEnded = false;
  std::vector<Cause> verdicts; // These causes would have raised but for action="warn".
  Report report;

  bool isSameAs(const Warned& other) const {
    return rank == other.rank && wait == other.wait && key == other.key;
  }
  bool isValid() const {
    return -kNever <= began && began <= 0 && began <= next && next <= kNever;
  }
};

// A Handover tells a standby coordinator what it could not learn by itself, such as why a rank has
// left. A rank that stood in as coordinator also sends one, as it steps down.
struct Handover {
  struct Entry {
    Identity identity;
    Snapshot lastWords; // This is the final state of a rank that has left, or empty.
    Death death;
  };
  std::vector<Entry> entries;
  std::vector<Focus> warnedOf; // These mismatches have had their warning.
  std::vector<Warned> warning; // This holds the latest warning, or is empty.
  std::vector<Slowdown> slowdownsTold;
  bool hasWarnedOfReplicas = false;
};

// Depth says how much a rank puts in its snapshot. Each level adds to the one before.
enum class Depth : uint8_t {
  Calls,
  Sites, // The answer adds the source lines of the calls.
  Stacks, // The answer adds the stacks of the threads.
  Activity, // The answer adds what each thread and DataLoader worker is doing.
  Last = Activity,
};

struct Inquiry {
  uint64_t id = 0;
  Depth depth = Depth::Calls;
  std::vector<Focus> focus; // The answer must include these calls, even if they have finished.
  RankSet witnesses; // These ranks send full snapshots, and the others short ones.
  bool withTimelines = false; // Every rank adds the times of its recent calls.
  RankSet hostReaders; // Each of these ranks adds the evidence about its host.
  bool asksNccl = false; // The lowest of `hostReaders` also runs NCCL's diagnostics of the job.
};

// Asks a rank for the times of its calls between `from` and `until`, by the coordinator's clock. If
// stack samples are asked for too, the rank answers at `until`.
struct TimelineRequest {
  uint64_t id = 0;
  Micros from = 0;
  Micros until = 0;
  Micros sampleGap = 0; // With 0, no stack is sampled.
  uint32_t thread = 0; // This thread is sampled. With 0, the rank names the one that trains.
  uint32_t mostCalls = 0;

  bool isValid() const {
    return isMoment(from) && isMoment(until) && isMoment(sampleGap) &&
           (sampleGap == 0 || sampleGap >= kShortestSampleGapMicros);
  }
};

// The timeout of this wait starts again, because the rank that it waits for has been given longer.
struct ExtendDeadline {
  WaitId wait = 0;
  Millis granted = 0; // That rank is in a section with this timeout, or in a debugger if it is 0.
  bool isValid() const {
    return isDuration(granted);
  }
};

// Lets a rank return from watchdog.fence(), as no peer is known to have made different calls.
struct FenceCleared {
  WaitId wait = 0;
  LaneId lane = 0;
  bool isVouchedFor = true; // If false, fence() warns that it could not compare all ranks.
};

enum class Event : uint8_t { None, Warning, Verdict, Resolved, Skip, Slowdown, Last = Slowdown };

// Asks a rank to log, post or write an event. A Verdict event that asks for none of those only says
// that another rank has reported a fault, as happens under action="warn".
struct Notice {
  std::string text;
  Event event = Event::None;
  bool logs = true;
  bool posts = false;
  bool writes = false;
  Report report; // Only an event has a report.
};

// Asks the receiver to watch this other rank of its host, and send a DeathNotice if it is killed.
struct Neighbour {
  Identity identity;
};

// These steps make the ranks raise together. Ranks send the first two, the coordinator the others.
enum class StepKind : uint8_t {
  Saving, // The rank is not ready because it is saving, and repeats this until it is.
  Ready, // The rank has marked its failed groups and run on_hang.
  Postpone, // Some rank is saving a checkpoint, so no rank may raise for another kPostponement.
  Release, // Every rank is ready, so those that are to raise may do so now.
  Enforce, // The error has ended a rank, so the ranks that were allowed to go on must raise too.
  Last = Enforce,
};
struct VerdictStep {
  StepKind kind = StepKind::Saving;
  uint64_t verdict = 0;
  bool forbidsAbort = false; // If true, ranks exit, as an abort would give a peer garbage.
};

struct Answer {
  uint64_t query = 0;
  std::string json;
};

// The coordinator confirms that it has a rank's last Status, so the rank may exit.
struct Receipt {};

// No peer is known to have made other calls than this rank's last ones, so the rank may leave.
struct LastCallsCompared {};

// ---- Between a hub and the coordinator, or its members.

using HubMember = uint64_t;
constexpr HubMember kHubItself = 0;

// A Bundle carries the messages that one rank forwards, each without the prefix that it repeats.
struct Bundle {
  struct Item {
    HubMember member = kHubItself;
    uint64_t repeated = 0; // This many bytes are shared with the previous message, and left out.
    std::string rest;
  };
  std::vector<Item> items;

  bool isValid() const;
};

// A hub sends these to the ranks whose messages it forwards. Any but Alive means that the hub has
// lost the coordinator, so they must look for one themselves.
enum class HubWord : uint8_t {
  Alive,
  CoordinatorGone,
  CoordinatorSilent,
  Last = CoordinatorSilent
};

// ---- Between the coordinators of unrelated communicators, through a process that is in both.

// A Trace asks the coordinator of an unrelated communicator whom a process waits for there.
struct Trace {
  uint64_t id = 0;
  WaitId wait = 0;
  bool looksClosely = true; // If false, only stored snapshots are searched, and only for a cycle.
  bool isDue = false; // A timeout has passed where the trace began.
  std::vector<Leg> legs; // These are the waits that the trace has followed so far.
};

struct TraceResult {
  enum class End : uint8_t { Unknown, Suspect, Cycle, ProvedCycle, Last = ProvedCycle };
  uint64_t id = 0;
  End end = End::Unknown;
  // A cycle is reported only by the coordinator whose Leg::crossing is this, the lowest in it.
  uint64_t lowestCrossing = 0;
  Millis granted = 0; // A section gives the suspect this long, and a debugger gives it kNever.
  Report report; // The report is empty unless the trace had `looksClosely` set.
  bool isValid() const {
    return isDuration(granted);
  }
};

// Says that the sender has had a hang in an unrelated communicator, to explain its exit here.
struct Relay {
  Report report;
  std::vector<LaneId> lanes; // That hang has also failed these groups here, in the sender.
  WaitId tracedWait = 0; // The ranks that this wait of the sender depends on are part of the hang.
};

using Message = std::variant<
    Hello,
    Status,
    VerdictStep,
    Query,
    Welcome,
    Pulse,
    Handover,
    Inquiry,
    ExtendDeadline,
    FenceCleared,
    Notice,
    Verdict,
    Answer,
    Receipt,
    LastCallsCompared,
    Trace,
    TraceResult,
    Relay,
    DeathNotice,
    Neighbour,
    TimelineRequest,
    Timeline,
    Bundle,
    HubWord,
    Vote,
    Ruling>;

// A packet is an encoded message: four bytes of length, then varints. A broadcast shares one.
using Packet = std::shared_ptr<const std::string>;
constexpr size_t kPacketHeader = 4;

Packet encode(const Message& message);
Packet packetOf(std::string_view body);
inline std::string_view bodyOf(const Packet& packet) {
  return packet ? std::string_view(*packet).substr(kPacketHeader) : "";
}
// Appends the failed groups to an encoded verdict, which is far cheaper than encoding it again.
Packet addLanes(const Packet& verdict, const std::vector<LaneId>& lanes);
class SharedPool;
// Takes the bytes after the header, and returns nothing unless they are exactly one valid message.
// Messages that are decoded with one pool have their equal Shared parts in common.
std::optional<Message> decode(std::string_view body, SharedPool* pool = nullptr);

} // namespace watchdog
