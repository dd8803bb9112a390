#pragma once

#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "core/deliver/announcer.h"
#include "core/deliver/armed_error.h"
#include "core/deliver/last_resort.h"
#include "core/deliver/phases.h"
#include "core/deliver/rescue.h"
#include "core/deliver/save_watch.h"

namespace watchdog {

// One verdict on this rank, on the monitor's thread. It observes the facts that the phases depend
// on, and carries out their effects. It decides nothing about order or time.
class Case {
 public:
  // What the process's other worlds must hear of a verdict.
  struct News {
    std::shared_ptr<Incident> incident;
    Lanes lanes; // of those worlds, which it has failed
    WaitId tracedWait = 0;
  };
  // The parts of the rank that all cases share.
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

  // Announces the verdict and fails its lanes. Without `isNews`, another world has sent the same
  // report before.
  Case(Context& context, std::shared_ptr<Incident> given, Rank self, bool isNews, Millis now);

  void handle(phases::Event event, Millis now);
  // The monitor is ending, so whoever waits must be freed now.
  void standDown();
  // The coordinator of another world has released a verdict on these lanes.
  void noteRelayed(const Verdict& relayed);
  void forbidAbort() {
    reachesUntoldPeer_ = true;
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
  // Whether its next step is due within milliseconds.
  bool isBusy() const;

  const std::shared_ptr<Incident> incident;

 private:
  // Work on other threads that comes before this rank is ready.
  struct Chores {
    DoneFlag written;
    DoneFlag printed;
    DoneFlag posted;
    DoneFlag dumped;
    DoneFlag guarded;
  };

  Lanes lanesThatCanFail() const;
  void announce(Rank self, bool isNews);
  void takePart(Rank self, bool isNews);
  void failLanes();
  void failBlockedLanes();
  void passOn(Lanes failed);
  bool onlyHasUnawaitedCalls() const;
  void startDump();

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

  // This rank's part in the verdict.
  Lanes lanes_;
  bool isInScope_ = false;
  bool isSpared_ = false;
  bool raisesOnlyInCalls_ = false;
  bool spoilsDevice_ = false;
  bool reachesUntoldPeer_ = false; // Some rank's abort would.
  WaitId tracedWait_ = 0; // this rank's, in another world
  std::set<LaneId> untold_; // lanes of other worlds, whose ranks must be told before any is freed
  std::set<uint64_t> deviceCallers_; // threads that may be blocked on the device

  bool hasLoggedSave_ = false;
  std::vector<DoneFlag> releases_;
  std::optional<uint64_t> callsAtError_;
  std::string exitReason_; // the last resort's
};

} // namespace watchdog
