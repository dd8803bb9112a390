#pragma once

#include <cstdint>
#include <vector>

#include "core/base/time.h"

// The life of one verdict on one rank, as a pure state machine. A Case observes the facts, and
// carries out the effects.
//
//   Preparing -> AwaitingSaves -> Ready -> Dormant <-> Raising -> Handling -> Closed
//                                                         \-> Exiting <-/
namespace watchdog::phases {

enum class Phase : uint8_t {
  Preparing, // The report is written, checkpoints are protected and on_hang runs.
  AwaitingSaves, // This rank is saving a checkpoint, so no rank may raise and get the job killed.
  Ready, // This rank waits until all others are ready too.
  Dormant, // The rank goes on, and raises only if it makes a call on a failed group.
  Raising, // The main thread is made to raise.
  Handling, // The job has got the error, and has not yet made calls again.
  Exiting, // The process ends, unless a save is under way.
  Closed, // The verdict can neither interrupt a thread nor end the process any more.
};

enum class Event : uint8_t {
  Tick,
  Postponed, // Some rank is saving a checkpoint, so the ranks raise later.
  Released, // Every rank is ready, so this one may raise.
  Enforced, // The error has ended another rank, so a rank that was allowed to go on must raise too.
  WorldEnded,
};

enum class Effect : uint8_t {
  StopRescue,
  AskToPostpone,
  Quarantine, // Refuse saves and GPU reads, since a peer's abort may now spoil this rank's tensors.
  SayReady,
  ReleaseBackends,
  EnterScope,
  Signal,
  Force,
  RestartLastResort,
  Exit,
  Close,
};

enum class Saves : uint8_t { Unknown, None, UnderWay };

// Holds the verdict's time of arrival, and the limits that count from it.
struct Terms {
  Millis receivedAt = 0;
  // This long after `receivedAt`, the rank stops waiting for the coordinator's release.
  Millis releaseWithin = 0;
  Millis rescueTime = 0;
  // A checkpoint may hold up all ranks until this long after `receivedAt`, when torch would fail.
  Millis saveTime = 0;
};

struct Facts {
  bool isAnnounced = true; // The message is printed, and the report is written.
  bool isDumpedAndPosted = true;
  bool areOtherWorldsTold = true;
  bool areGuardsUp = true;
  bool isRescuing = false;
  Saves saves = Saves::None;
  bool isInScope = false;
  bool isSpared = false;
  bool aborts = false; // A failed group is on NCCL, so an abort must unblock its waiters.
  // Torch would have raised only inside a call, where the job may catch it, so we do the same.
  bool raisesOnlyInCalls = false;
  bool isBlockedOnFailedCall = false;
  bool hasRaised = false;
  bool isSignalDeferred = false; // The main thread ignored our last signal, as it was saving.
  bool mustExit = false; // The rank exits in place of raising.
  bool isBeyondHelp = false; // The error cannot get the rank moving, so it must exit.
  bool hasMovedOn = false; // The job makes calls again, and nothing of the failure is left.
};

struct State {
  Phase phase = Phase::Preparing;
  Millis since = 0; // This is when the phase began, or when the main thread became due to raise.
  Millis releaseAt = 0;
  Millis repeatAt = 0; // AskToPostpone or Force is next repeated at this time.
  bool isSignalled = false;

  static State initial(const Terms& terms) {
    return {.since = terms.receivedAt, .releaseAt = terms.receivedAt + terms.releaseWithin};
  }
  bool isReleased() const {
    return phase > Phase::Ready;
  }
};

struct Step {
  State state;
  std::vector<Effect> effects;
};

Step step(const State& state, Event event, const Terms& terms, const Facts& facts, Millis now);

// Returns whether the next step needs to know of checkpoints being written, which is slow to find.
bool dependsOnSaves(const State& state, const Facts& facts);

} // namespace watchdog::phases
