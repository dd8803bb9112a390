#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "adapters/c10d/common/backend_lane.h"
#include "adapters/c10d/gloo/gloo_observer.h"
#include "adapters/portable/gloo_crash.h"
#include "core/sample/activity.h"

namespace watchdog {

// Records one Gloo backend's calls. It wraps each Work, to see the call end and to make it raise.
class GlooLane final : public BackendLane {
 public:
  static constexpr Traits kTraits = {
      Trait::PairsByCount, Trait::DeadlineCanBeCaught, Trait::TimesEachMessage,
      Trait::CanReleaseWaiter, Trait::NoticesLostPeer};

  static std::shared_ptr<GlooLane> make(Origin origin, c10d::ProcessGroupGloo& backend);
  GlooLane(Origin origin, c10d::ProcessGroupGloo& backend);

  void release() override;
  void retire() override;
  void standDown() override;
  bool isDrained() const override;
  Ticket callAwaitedAt(uintptr_t address) override;
  std::optional<Millis> messageAge() const override;
  Traffic traffic() const override {
    return observer_.traffic(*this);
  }
  // Returns the first pending collective from `from` on whose Gloo timeout we postponed, or 0.
  uint64_t oldestMovedCall(uint64_t from) const;
  Millis transfersWaitSince();
  void timeOut(); // Fails all calls by closing the connections, as Gloo's own timeout does.
  // Waits until the connections of a failed group are closed. Gloo too closes them before it
  // raises, so that no peer receives a message whose send has failed.
  void awaitClosing() const;
  bool isWedged() const {
    return glooWedges() != earlierWedges_;
  }

  // A Sleeper is a future, or a thread in a send or a receive, that only `free` can unblock.
  struct Sleeper {
    Signature call;
    std::function<void(const std::shared_ptr<Incident>&)> free;
    Millis movedSince = kNever; // This is when the wait began, if we enforce its timeout.
    const c10::ivalue::Future* future = nullptr;
    Ticket ticket; // The future completes when this recorded call ends.
  };
  using Sleepers = std::list<Sleeper>;
  Sleepers::iterator addSleeper(Sleeper sleeper);
  void removeSleeper(Sleepers::iterator sleeper);

  // Marks the calls as done, now that their Future has completed.
  void finishAs(const c10::ivalue::Future& done, Batch batch);

 private:
  std::shared_ptr<GlooLane> self() {
    return std::static_pointer_cast<GlooLane>(shared_from_this());
  }
  void armDeadMansSwitch();
  WorkPtr run(Invocation& call) override;
  bool mayBeAPeersFault(const std::exception_ptr& error) const override;
  WorkPtr enter(Invocation& call, Batch batch);
  std::shared_ptr<Incident> causeOfFailedBarrier(
      Ticket ticket, const Signature& call, const std::string& error, const Incident* earlier);
  void runMonitoredBarrier(Invocation& call, Batch batch);
  void finishWithInnerWorks(uint64_t seqBefore, Batch batch);
  bool timesWholeCall(const Request& request);
  bool hasFailedForTransfers() const;
  void keepTime(const std::vector<WorkPtr>& traps);
  using Works = std::vector<c10::intrusive_ptr<c10d::ProcessGroupGloo::AsyncWork>>;
  // Returns the backend's queued and running Works whose sequence numbers are above `after`.
  static Works unfinishedWorks(c10d::ProcessGroupGloo& backend, uint64_t after = 0);

  c10d::ProcessGroupGloo& backend_; // Use this only during a call, which keeps it alive.
  const GlooObserver observer_;
  mutable std::atomic<bool> seesMessages_{canSeeSleeps()};
  // Calls up to this index in `ring` are timed as a whole, whereas Gloo would time each message.
  mutable std::atomic<uint64_t> timesWholeCallsUpTo_{0};
  const int earlierWedges_ = glooWedges();
  std::atomic<bool> hasMovedDeadlines_{false};
  std::atomic<bool> hasFailedBarrier_{false};
  std::atomic<bool> catchesCrashes_{false};
  std::atomic<bool> isKeepingTime_{false};
  std::atomic<bool> hasClosed_{false}; // We have closed the connections, or tried to.
  std::mutex sleepersMutex_; // This guards the list. Sleepers are woken and freed outside it.
  Sleepers sleepers_;
};

} // namespace watchdog
