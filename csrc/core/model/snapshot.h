#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/base/time.h"
#include "core/model/call.h"
#include "core/model/evidence.h"
#include "core/model/forgotten.h"
#include "core/model/rank_context.h"
#include "core/model/replicas.h"
#include "core/model/shared.h"
#include "core/model/timeline.h"
#include "core/model/traits.h"

namespace watchdog {

// A lane is one backend of one process group. A group that mixes Gloo and NCCL has two, because its
// ranks need not interleave their calls to the two alike. The id is the same on every member.
using LaneId = uint64_t;

// A world is a set of processes with one numbering of ranks: the default process group, or a
// communicator made outside it. This id names a world within one process.
using WorldId = uint64_t;
constexpr WorldId kDefaultWorld = 0;

// A WaitId names a wait within one rank.
using WaitId = uint64_t;

// Sends and receives outside a batch get this tag, as NCCL may give them their own communicator.
constexpr int64_t kUnbatchedTag = -1;

// TransferSequence holds the sends or the receives between this rank and one peer under one tag.
struct TransferSequence {
  int64_t tag = 0;
  Call last; // This is the latest call, and its `slot` is how many there have been.
  uint64_t order = 0; // This numbers `last` among all sends and receives of the group.
  uint64_t droppedSlot = 0; // This is the slot of the last call freed without a wait().
  SiteId droppedSite = 0;
};

// SiteCount says how many of a group's collectives came from one call site.
struct SiteCount {
  SiteId site = 0;
  uint64_t count = 0;
  uint64_t firstSeq = 0;
  uint64_t lastSeq = 0;
};

// EarlierSizes describes the recent calls that came from the same site as a given one, before it.
struct EarlierSizes {
  uint64_t calls = 0;
  int64_t least = 0;
  int64_t most = 0;
  uint64_t hash = 0; // This hashes the position and the size of each call.
  bool operator==(const EarlierSizes&) const = default;
};

// Traffic holds what the kernel knows of a group's sockets. The defaults mean that it is unknown.
struct Traffic {
  Millis quietFor = kNever; // Bytes last moved this long ago.
  RankSet mayDeliver; // Data from these peers may still be on its way.
};

// LaneState says how far one rank has got on one backend of one process group.
struct LaneState {
  LaneId id = 0;
  std::string group; // This is torch's group_name.
  std::string label; // This is "default", or else the group_desc, or else the group_name.
  RankSet members; // The set is empty if the members cannot be identified.
  Traits traits;
  bool numbered = false; // `id` depends on the earlier groups seen, so peers' may differ.
  bool closed = false;
  bool failed = false; // The watchdog has failed the group, so its collectives raise.
  bool met = false; // A collective has finished, so the members have found each other.
  bool drifted = false; // Our count of calls differs from the backend's, and maybe peers'.
  // We missed a call, or one failed, so our count of collectives may differ from the peers'.
  bool uncounted = false;
  bool sequencesExact = true; // If false, we missed a send or receive, so cannot pair them.
  uint64_t base = 0; // The backend had counted this many collectives when watching began.
  uint64_t issued = 0; // This is the position of the rank's latest collective in the group.
  Millis issuedAgo = kNever;
  SharedList<Call> calls; // These are some recent collectives, oldest first.
  // Under each peer and tag, the latest call is listed before any earlier ones.
  std::vector<TransferSequence> sequences;
  std::vector<SiteCount> siteCounts;
  EarlierSizes earlierSizes; // This covers calls before the last one in the coordinator's Focus.
  Traffic traffic; // This is filled in only when the coordinator asks for stacks.

  bool has(Trait trait) const {
    return traits.has(trait);
  }
  const Call* callAt(uint64_t slot) const;
  const TransferSequence* sequence(Op op, Rank peer, int64_t tag) const;
};

enum class WaitKind : uint8_t {
  Collective,
  Transfer,
  Fence,
  NewGroup,
  Init,
  Destroy,
  Loader,
  Store,
  Section,
  Named, // This is a collective that matches by name, as Horovod's do.
  Outside, // The wait is in a communicator that this snapshot's coordinator does not cover.
  Last = Outside,
};

// Hold says how sure we are that a wait blocks its thread, which can then make no further call.
enum class Hold : uint8_t { None, Likely, Certain, Last = Certain };

// A Wait is an unfinished call of one rank, or a timed stretch of code such as a section.
struct Wait {
  WaitId id = 0;
  WaitKind kind = WaitKind::Collective;
  WaitKind outsideKind = WaitKind::Collective; // An Outside wait is really of this kind.
  Unsent<WorldId> world = kDefaultWorld;
  LaneId lane = 0;
  Call call; // The site and the thread are always set, and the signature only if isCall().
  int64_t tag = 0;
  Hold hold = Hold::None;
  bool timed = false; // The thread gave wait() a timeout, so it will give up by itself.
  bool catchable = false; // The backend's timeout is an error that the job may survive.
  bool hasHandler = false; // The thread is in a `try` that may catch the timeout.
  bool hasFuture = false; // This call, or a later one of its group, may run a callback as it ends.
  bool started = true; // This is false until the GPU reaches the call.
  bool unconfirmed = false; // CUDA does not answer, so the call may have ended unseen.
  bool replayed = false; // The call is part of a CUDA graph.
  bool connecting = false; // The call is still setting up its communicator.
  Unsent<bool> launching = false; // The backend has yet to begin the call.
  bool runsByRank = false; // The backend runs the call as one broadcast or reduce for each rank.
  bool onOtherGpu = false; // The call's GPU is not that of its group's communicator.
  bool splits = false; // This new_group splits the communicator of `members`, so it needs them all.
  bool torchLimit = false; // `limit` is torch's timeout, and not one given to the watchdog.
  WaitId behind = 0; // The call is queued behind this one on its CUDA stream.
  Millis age = 0;
  Millis counted = 0; // This part of the wait's age counts towards its timeout.
  Millis stopped = 0; // The process was suspended for this long, which `counted` leaves out.
  Millis limit = kNever;
  Millis groupTimeout = 0; // This is the group's timeout, even if this wait is exempt from it.
  std::string error; // This is the error that the backend has raised for the call, if any.
  std::string name; // This names the section, the store's key, the new group or the Outside group.
  std::string note; // In init_process_group, this has the address and the launcher's variables.
  RankSet members; // These are the ranks of the group that is being made.

  bool isCall() const {
    return kind == WaitKind::Collective || kind == WaitKind::Transfer || kind == WaitKind::Named;
  }
  // Says whether the wait names no peers, so that we cannot tell which ranks it needs.
  bool isOwnAffair() const {
    return kind == WaitKind::Loader || kind == WaitKind::Store || kind == WaitKind::Section ||
           kind == WaitKind::Outside;
  }
  bool isOverdue() const;
  // Sums of these durations must not overflow, whatever a peer has sent.
  bool isValid() const {
    return isDuration(age) && isDuration(counted) && isDuration(stopped) && isDuration(limit) &&
           isDuration(groupTimeout);
  }
};

enum class Activity : uint8_t {
  Unknown,
  Running,
  Asleep,
  OnLock,
  InDiskIo,
  ReadingStdin,
  InOtherIo,
  AwaitingChild,
  KeepingGil,
  AwaitingTask,
  Last = AwaitingTask,
};

struct ThreadState {
  uint32_t id = 0; // Call::thread has this id. A thread that has made no call may have 0.
  std::string name;
  bool main = false;
  bool mayCall = false; // The thread is not blocked in a call, and may run the user's code.
  Activity activity = Activity::Unknown;
  Stack stack;
  WATCHDOG_FIELDS(id, name, main, mayCall, activity, stack)
};

struct WorkerState {
  int32_t pid = 0;
  int64_t sample = -1; // This index was given to __getitem__. It is -1 if unknown.
  Activity activity = Activity::Unknown;
  Stack stack;
  int32_t number = -1; // This is the worker's id in its DataLoader, or -1 if unknown.
  int64_t batches = -1; // The worker has produced this many in this pass, or -1 if unknown.
  WATCHDOG_FIELDS(pid, sample, activity, stack, number, batches)
};

// Awaited is a thread or a child process that a rank's main thread waits for.
struct Awaited {
  std::string name;
  // If set, the waiter is blocked on an object of this kind, such as "queue", that this entry uses.
  std::string shares;
  uint32_t depth = 0; // Above 0, the waiter is the nearest earlier entry of a lower depth.
  int32_t pid = 0; // This is 0 for a thread.
  Activity activity = Activity::Unknown;
  Stack stack;
  WATCHDOG_FIELDS(name, shares, depth, pid, activity, stack)
};

// LoaderPasses counts what a rank has fetched from DataLoaders at one call site.
struct LoaderPasses {
  SiteId site = 0;
  uint64_t batches = 0; // The current pass over the DataLoader has given this many batches.
  uint64_t ended = 0; // This many passes have run to their end.
  uint64_t length = 0; // The last pass that ran to its end gave this many batches.
};

// OtherProcess is a watched process on the host of a rank that waits in init_process_group.
struct OtherProcess {
  int32_t pid = 0;
  std::string doing; // The process's own account of where it is stays empty for another job's.
};

// Motion says whether a rank that waits for no other rank is still getting anywhere.
enum class Motion : uint8_t {
  Busy, // The rank works, is in a wait that is timed elsewhere, or waits for a request.
  Quiet, // The rank stands still, which may be as intended.
  Blocked, // The rank waits for work to end. That is a fault only if no rank can be doing the work.
  PollsInVain, // The rank keeps asking a handle that cannot complete until it is waited for.
  Stopped, // The rank used to make steps or calls, and now stands still.
  CannotExit,
  Last = CannotExit,
};

struct Standstill {
  Motion motion = Motion::Busy;
  uint64_t work = 0; // This counts the rank's steps and calls, and is 0 once it has moved on.
  Millis lasted = 0;
  bool isValid() const {
    return isDuration(lasted);
  }
};

struct Site {
  SiteId id = 0;
  Stack stack;
  // For each of programFrames(), this has the nearest `for` line above it. It may be empty.
  std::vector<std::string> loops;
};

// FormedGroup is a new_group call that has returned, on members and others alike.
struct FormedGroup {
  std::string name;
  RankSet members;
  SiteId site = 0;
  static uint64_t keyOf(const std::string& name, const RankSet& members) {
    return mixText(members.hash(), name);
  }
};

enum class Life : uint8_t {
  Running,
  Exiting, // The process is in its exit hooks, which may still make calls.
  Finished,
  Destroyed, // The rank has destroyed the default process group.
  Crashed,
  Disabled, // The rank has turned the watchdog off.
  Last = Disabled,
};

struct Crash {
  std::string type;
  std::string text;
  Stack stack;
  uint64_t incident = 0; // If the exception is our own error, this is its report's incident.
  WATCHDOG_FIELDS(type, text, stack, incident)
};

// A Snapshot holds one rank's groups and waits at one moment. It has stacks only on request.
struct Snapshot {
  Life life = Life::Running;
  bool raises = true; // This is false under action="warn".
  bool hasWebhook = false;
  bool late = false; // If true, the rank may have made groups and calls before enable().
  // If true, this snapshot's coordinator times the process's DataLoader, section and store waits.
  bool isHome = true;
  bool countsSplits = true; // If false, the rank missed a split, so is never blamed in one.
  bool closedNumbered = false; // The rank has destroyed a group that is LaneState::numbered.
  bool inDebugger = false; // The rank is at a prompt that somebody can type into.
  bool othersMayCall = false; // If true, another thread may yet call, so no deadlock is proved.
  uint64_t verdict = 0; // This is the id of the last verdict that told this rank to raise.
  uint64_t failedWaits = 0; // This many waits have ended in an error.
  Millis awakeFor = kNever; // The process has run for this long since it was last suspended.
  Millis answerTime = 0; // The rank took this long to answer the coordinator's request.
  Millis warnAfter = kNever;
  Millis rescueTime = 0; // The rank's on_hang callback may take this long.
  uint64_t awakeMicros = 0;
  uint64_t waitedMicros = 0; // The rank has spent this long with a collective in flight.
  std::string reportDir;
  std::string gpu; // This is the PCI bus id of the rank's GPU.
  std::string otherGpu; // This is the bus id of another GPU on which the rank last made a call.
  std::string gpuFault; // This CUDA error means that the rank can finish no more NCCL calls.
  uint64_t gpuClaim = 0; // This hash of the rank's GPU finds two ranks on one. It is 0 if unknown.
  std::vector<LaneState> lanes;
  std::vector<Wait> waits;
  std::vector<FormedGroup> formed; // These are the rank's latest new_group calls.
  Forgotten forgotten; // This remembers the ids of groups too old for `lanes` and `formed`.
  Crash crash;
  std::vector<ReplicaChecksum> replicas;
  SharedList<Site> sites;
  SharedList<ThreadState> threads;
  std::vector<WorkerState> workers;
  std::vector<Awaited> awaited;
  std::vector<LoaderPasses> loaders; // The site of the latest fetch comes first.
  std::vector<OtherProcess> otherProcesses;
  Standstill standstill;
  Shared<RankContext> rankContext;
  Evidence evidence;
  Shared<Timeline> timeline; // This is filled in only for a report or a trace.

  const LaneState* lane(LaneId id) const;
  const Wait* wait(WaitId id) const;
  const ThreadState* thread(uint32_t id) const;
  const ThreadState* mainThread() const;
  const Stack& site(SiteId id) const;
  bool waitsOutside() const;
  // A rank also seems crashed if it destroys its process group while an exception propagates. A
  // caller may yet catch that exception, so this only chooses the name of the cause.
  bool seemsCrashed() const {
    return life == Life::Crashed || (!crash.type.empty() && life != Life::Finished);
  }
  bool hasLeft() const {
    return life == Life::Finished || life == Life::Destroyed || life == Life::Crashed;
  }
  bool isValid() const {
    return isDuration(warnAfter) && isDuration(rescueTime) && isDuration(awakeFor) &&
           isDuration(answerTime);
  }
};

void forEachStack(Snapshot& snapshot, const std::function<void(Stack&)>& visit);

// Returns the innermost DataLoader fetch, wait in the store or section that the rank is in.
const Wait* regionOf(const Snapshot& snapshot, WaitKind kind);
// Returns the longest timeout that a watchdog.section() still grants the rank, or 0.
Millis longestSection(const Snapshot& snapshot);
// Returns the thread whose stack explains why a rank is late: the main one, or one that it joins.
const ThreadState* busyThread(const Snapshot& snapshot);
// Returns the wait in an unrelated communicator that blocks the rank's thread or its GPU, or null.
const Wait* outsideWaitOf(const Snapshot& snapshot);

// A Digest hashes a group's collectives first..last, to find a mismatch that raised no error.
struct Digest {
  LaneId lane = 0;
  uint64_t first = 0;
  uint64_t last = 0;
  uint64_t hash = 0;
  uint64_t balance = 0;
  uint64_t places = 0; // This hashes the stack of each call.
  uint64_t placesInAnyOrder = 0;
  uint64_t subjects = 0;
};

// Returns how many collectives one hash covers. A large job sends fewer hashes.
inline uint64_t digestSpan(Rank worldSize) {
  return worldSize <= 256 ? 16 : 256;
}

// Focus holds the range of a group's collectives that the coordinator wants to see in a snapshot.
struct Focus {
  LaneId lane = 0;
  uint64_t first = 0;
  uint64_t last = 0;
  bool operator==(const Focus&) const = default;
};

} // namespace watchdog
