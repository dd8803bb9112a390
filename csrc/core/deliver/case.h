#pragma once

#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "core/deliver/announcer.h"
#include "core/deliver/armed_error.h"
#include "core/deliver/last_resort.h"
#include "core/deliver/phases.h"
#include "core/deliver/save_watch.h"

namespace watchdog {

// Carries out one verdict on this rank, on the monitor's thread. A Case gathers the facts that
// phases::step() needs and performs its effects, but decides nothing about order or time.
class Case {
 public:
  // News passes a verdict on to the unrelated communicators that this process is also in.
  struct News {
    std::shared_ptr<Incident> incident;
    Lanes lanes; // The verdict has failed these groups of those communicators.
    WaitId tracedWait = 0;
  };
  struct Context {
    std::shared_ptr<Recorder> recorder;
    Sampler& sampler;
    Host& host;
    Announcer& announcer;
    ArmedError& armedError;
    std::shared_ptr<SaveWatch> saves;
    std::vector<News> news;
    std::vector<std::pair<WorldId, Message>> forCoordinators;
    std::shared_ptr<Incident> lastInScope;
  };

  // Reports the hang and fails its groups. `isNews` is false if another coordinator sent it first.
  Case(Context& context, std::shared_ptr<Incident> given, Rank self, bool isNews, Millis now);

  void handle(phases::Event event, Millis now);
  // Unblocks the waiting threads at once, because the monitor thread is about to end.
  void standDown();
  // Notes that the peers in another communicator now know of the hang, so aborting it is safe.
  void noteRelayed(const Verdict& relayed);
  void forbidAbort() {
    reachesUntoldPeer_ = true;
  }

  bool forbidsAbort() const {
    return reachesUntoldPeer_;
  }
  phases::Phase phase() const {
    return state_.phase;
  }
  bool concernsThisRank() const {
    return isInScope_ || isSpared_ || !lanes_.empty() || rescue_;
  }
  bool raisesOrRescues() const {
    return isInScope_ || isSpared_ || rescue_;
  }
  bool pausesDevices() const {
    return spoilsDevice_ && (!state_.isReleased() || !incident->mayAbort);
  }
  // Returns whether the next step is due within milliseconds.
  bool isBusy() const;

  const std::shared_ptr<Incident> incident;

 private:
  // This work runs on other threads, and must end before the rank reports ready.
  struct Chores {
    DoneFlag written;
    DoneFlag printed;
    DoneFlag posted;
    DoneFlag dumped;
    DoneFlag guarded;
  };

  struct Rescue {
    std::atomic<uint64_t> ident{0};
    std::atomic<bool> isDone{false};
  };

  Lanes lanesThatCanFail() const;
  void announce(Rank self, bool isNews);
  void takePart(Rank self);
  bool isPassedOver(Rank self, const Lanes& failed) const;
  void failLanes(Rank self);
  void failBlockedLanes();
  void passOn(Lanes failed);
  bool onlyHasUnawaitedCalls() const;
  void startDump();
  void startRescue();

  phases::Facts observe(Millis now);
  bool isBlockedOnFailedCall() const;
  bool hasMovedOn();

  void carryOut(phases::Effect effect);
  void stopRescue();
  void askToPostpone();
  void beginQuarantine();
  void checkAbortIsSafe();
  void exitWithoutAbort(const char* reason);
  void releaseBackends();
  void releaseLane(const std::shared_ptr<Lane>& lane);
  void enterScope();
  void signal();
  void force();
  void close();

  Context& context_;
  phases::Terms terms_;
  phases::State state_;
  Chores chores_;
  std::shared_ptr<Rescue> rescue_;
  std::optional<LastResort> lastResort_;

  Lanes lanes_;
  bool isInScope_ = false;
  bool isSpared_ = false;
  bool raisesOnlyInCalls_ = false;
  bool spoilsDevice_ = false;
  // If true, this rank must not abort NCCL, since a peer that was not told would get garbage.
  bool reachesUntoldPeer_ = false;
  // The coordinator has said that all ranks are ready. No NCCL abort is safe before that.
  bool arePeersReady_ = false;
  // The hang runs through this wait in an unrelated communicator, whose group must fail too.
  WaitId tracedWait_ = 0;
  // The peers in these groups have another coordinator, and must be told before we abort anything.
  std::set<LaneId> untold_;
  std::set<uint64_t> deviceCallers_; // These threads may be blocked on the GPU, and must raise too.

  bool hasLoggedSave_ = false;
  std::vector<DoneFlag> releases_;
  std::optional<uint64_t> callsAtError_;
  std::string exitReason_; // If this is not empty, the rank is stuck for this reason and exits.
};

} // namespace watchdog
