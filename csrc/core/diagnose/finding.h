#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "core/diagnose/matching.h"
#include "core/model/report.h"

namespace watchdog {

enum class Urgency : uint8_t {
  Suspicion, // The coordinator should ask the ranks for more, and say nothing yet.
  Warning,
  Due, // A timeout has passed, so the ranks raise.
  Proof,
};

enum class Role : uint8_t {
  Caller, // The rank made one of the calls of a mismatch.
  Waiter,
  Missing, // Others wait for this rank, directly or not, and it waits for nobody.
  Bystander, // The rank has not reached the call, or nothing is known about it.
};

// A variant says which form of its cause a rule has found.
enum class Variant : uint8_t {
  Plain,
  Splits, // In an all_to_all, a rank sends more or less than its peer expects.
  ShortBuffer, // A receive is smaller than its send.
  ListForm, // Only some ranks passed a list, which the backend runs as other calls.
  Overflow, // A log shows that Gloo got too large a message, but not in which calls.
  Unproven, // Another thread or a timeout may yet break the cycle of a deadlock.
  AcrossWorlds, // The deadlock runs through communicators outside the default process group.
  DeviceBusy, // The call is queued behind other work on the GPU.
  DeviceStopped, // A GPU has failed, so its finished calls are still listed as unfinished.
  Standstill, // No rank waits for another, and none gets anywhere.
  NothingWrong, // In the dumps, logs or stacks, no rank waits at all.
  DroppedHandle, // The peer of a send or a receive freed its handle without a wait().
  WorldSize, // The ranks gave different world sizes.
  TwinRanks,
  GroupMembers,
  SharedDevice,
  OtherDevice, // A call is not on the GPU of its group's communicator.
};

// Involved is one rank's part in a finding. It points into the Job that was diagnosed.
struct Involved {
  Rank rank = kNoRank;
  Role role = Role::Waiter;
  const Wait* wait = nullptr;
  const Call* call = nullptr;
  LaneId lane = 0;
  std::shared_ptr<const RankSet> waitsFor;

  bool waitsIn(WaitKind kind) const {
    return wait != nullptr && wait->kind == kind;
  }
};

// This wait's timeout starts again, as the rank that it needs is in a section or a debugger.
struct ExtendedWait {
  Rank rank = kNoRank;
  WaitId wait = 0;
  Millis granted = 0; // This is the timeout of that rank's section, or 0 for a debugger.
  bool operator==(const ExtendedWait&) const = default;
};

// Divergence is a call site that two ranks passed unequally often.
struct Divergence {
  const Stack* stack = nullptr;
  Rank rank = kNoRank;
  uint64_t count = 0;
  uint64_t othersCount = 0;
  uint64_t firstSeq = 0;
  bool inPackage = false; // The stacks differ only inside a package, which may be on purpose.
};

// A Finding is what a rule has found. It points into the diagnosed Job, and must not outlive it.
struct Finding {
  Cause cause = Cause::Stalled;
  Variant variant = Variant::Plain;
  Urgency urgency = Urgency::Warning;
  uint64_t key = 0; // This hash is equal in two diagnoses of the same hang.
  bool awaitsMembers = false; // If true, raising waits briefly for members yet to make the call.
  bool tainted = false;
  bool survivable = false; // Gloo would raise here too, so only the ranks that it would fail raise.
  bool refused = false; // Torch has refused the stuck call, and the job may catch that and go on.
  std::vector<Rank> suspects;
  std::vector<Rank> witnesses; // The message needs full snapshots of these ranks too.
  Involved stuck; // The report names this call.
  Involved trigger; // This wait has lasted too long. A proven finding needs none.
  std::vector<Involved> involved;
  std::vector<Involved> cycle; // Each of these waits for the next.

  // followUp() fills in the fields below. See Verdict for those of the same name.
  bool isByName = false; // The stuck call matches the other ranks' calls by its name.
  std::vector<Divergence> divergences;
  std::vector<Rank> scope;
  std::vector<Rank> spared;
  std::vector<Rank> cutOff;
  std::vector<LaneCutOff> cutOffByLane;
  std::vector<LaneId> lanes;
  bool forestallsDump = false;
  // Some groups fail only because they share NCCL resources with another.
  bool abortIsShared = false;

  // Returns the range of the last few collectives up to the stuck one, to ask the ranks for.
  std::optional<Focus> focus() const;
  // Says whether calls that did not belong together have already completed together.
  bool hasMismatchCompleted() const;
  bool canOnlyWarn(const Job& job) const;
  // Returns how a killed suspect died, if another rank on its host has reported that.
  const Death& death(const Job& job) const;
  // Says whether the finding is about a monitored_barrier that has timed out.
  bool hasBarrierGivenUp() const;
  void involve(const std::vector<Rank>& ranks, Role role);

  // Says whether the ranks' ops or arguments differ, as opposed to a subtler form of mismatch.
  bool isPlainMismatch() const {
    return cause == Cause::Mismatch && variant == Variant::Plain;
  }
  std::vector<Involved> callers() const;
  bool differsFromStuckCall(const Involved& other) const;
  // Says whether the ranks called one op from one line, so that only their arguments differ.
  bool comesFromOneLine(const Job& job) const;
};

// Sets `stuck` to the call of the lowest rank that waits, preferring one that waits for a suspect.
void chooseStuckCall(Finding& finding);

// MismatchSide holds the ranks that made one and the same call in a mismatch.
struct MismatchSide {
  Involved first;
  std::vector<Rank> ranks;
};
// Groups the callers of a mismatch by the call that they made, with the smallest side first.
std::vector<MismatchSide> sidesOf(const std::vector<Involved>& callers);
// Returns the ranks outside the largest side, or none if two sides tie for that.
std::vector<Rank> minorityOf(const std::vector<MismatchSide>& sides);

std::map<Rank, std::vector<Rank>> ranksByWorldSize(const Job& job);

// Returns the state to report for a rank in no call. One that destroyed this group is "finished".
RankState stateOf(const Member& member, LaneId lane);

// Returns null if the rank is in no call on a group.
const LaneState* laneOf(const Job& job, const Involved& involved);
const Stack& stackOf(const Job& job, const Involved& involved);
// Says whether another thread of this rank has lately made a collective on the same group.
bool sharesLaneWithThreads(const Job& job, const Involved& caller);

// Returns the peer's sends or receives that match the waiter's, if the peer has freed the handle of
// the matching call, or of a later one, without a wait().
const TransferSequence* droppedOtherEnd(const Job& job, const Involved& waiter);

inline bool isFailedBarrier(const Wait& wait) {
  return wait.isCall() && wait.call.signature.op == Op::MonitoredBarrier && !wait.error.empty();
}

} // namespace watchdog
