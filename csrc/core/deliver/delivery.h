#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "core/deliver/announcer.h"
#include "core/deliver/armed_error.h"
#include "core/deliver/last_resort.h"
#include "core/deliver/rescue.h"
#include "core/host/host.h"
#include "core/record/recorder.h"
#include "core/sample/sampler.h"

namespace watchdog {

// Carries out verdicts on this rank, in the order: flag the groups, write the report, run the
// rescue, arm the exception, wait for the other ranks, release the backends.
class Delivery {
 public:
  // What the process's other worlds must hear of a verdict.
  struct News {
    std::shared_ptr<Incident> incident;
    Lanes lanes; // of those worlds, which it has failed
    WaitId tracedWait = 0;
  };

  Delivery(std::shared_ptr<Recorder> recorder, Sampler& sampler, Host& host);

  // ---- On the monitor's thread.
  void onVerdict(Verdict verdict, Rank self, Millis now, WorldId world = kDefaultWorld);
  void onRelease(uint64_t verdict, Millis now);
  void onEnforce(uint64_t verdict, Millis now);
  // Returns the verdicts for which this rank has just become ready.
  std::vector<std::shared_ptr<Incident>> tick(Millis now);
  std::vector<News> takeNews() {
    return std::exchange(news_, {});
  }
  void forgetWorld(WorldId world);
  void standDown();

  bool isBusy() const;
  // Whether it has something to print, or is not yet allowed to exit.
  bool isSpeaking() const;
  bool hasVerdict() const {
    return !cases_.empty();
  }
  // Whether some rank may still be running its rescue.
  bool awaitsRelease() const;
  // Whether a verdict of this world is still being carried out.
  bool isAtWorkIn(WorldId world) const;
  // The id under which that world knows it.
  uint64_t lastInScope(WorldId world = kDefaultWorld) const;

  // ---- On any thread.
  std::shared_ptr<Incident> latest() const;

  Announcer announcer; // for the monitor's thread
  ArmedError armedError;

 private:
  // The strongest that has been used to make the main thread raise.
  enum class Means : uint8_t { None, Signal, Force };

  struct Case {
    std::shared_ptr<Incident> incident;
    std::vector<std::shared_ptr<Lane>> lanes;
    bool inScope = false;
    bool spared = false;
    // As torch does, where the job may be ready to catch it. If the call has raised by itself, or
    // has ended, an error anywhere else would be a second one.
    bool raisesOnlyInCalls = false;
    bool ready = false;
    WaitId tracedWait = 0; // this rank's, in another world
    std::vector<LaneId> relayed; // of other worlds, whose ranks must be told before any is freed
    Millis receivedAt = 0;
    Millis insistsSince = kNever; // from the release, on a rank that must raise
    Means means = Means::None;
    DoneFlag written;
    DoneFlag spoken;
    DoneFlag posted;
    DoneFlag dumped;
    std::shared_ptr<Rescue> rescue;
    std::vector<DoneFlag> released;
    std::vector<uint64_t> deviceCallers; // threads that may be blocked on the device
    std::optional<LastResort> lastResort;
  };

  Case* find(uint64_t verdict);
  const Case* siblingOf(const Verdict& verdict, WorldId world) const;
  void announce(Case& current, Rank self, bool isNews);
  void failLanes(Case& current);
  void failTracedLane(Case& current);
  void passOn(Case& current, Lanes failed);
  bool areOtherWorldsTold(const Case& current) const;
  void failBlockedLanes(Case& current);
  bool onlyHasUnawaitedCalls(const Verdict& verdict) const;
  DoneFlag startDump(const Case& current);
  void enterScope(Case& current);
  void releaseLane(Case& current, const std::shared_ptr<Lane>& lane);
  bool mustForceMainThread() const;
  void forestallAbort(Case& current);
  void interrupt(const Case& current);
  bool becomesReady(Case& current, Millis now);
  bool isBlockedOnFailedCall(const Case& current) const;
  void insist(Case& current, Millis now);

  std::shared_ptr<Recorder> recorder_;
  Sampler& sampler_;
  Host& host_;
  std::list<Case> cases_;
  std::set<uint64_t> seen_;
  std::shared_ptr<Incident> lastInScope_;
  std::vector<News> news_;

  mutable std::mutex mutex_; // a leaf, for `latest_`
  std::shared_ptr<Incident> latest_;
};

} // namespace watchdog
