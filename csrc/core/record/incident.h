#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "core/model/report.h"

namespace watchdog {

// Holds a verdict, and how far this rank has got in raising it. Any thread may use it.
class Incident {
 public:
  // `sibling` is the same hang as told by another coordinator. Raising one counts for both.
  explicit Incident(
      Verdict given, WorldId itsWorld = kDefaultWorld, const Incident* sibling = nullptr)
      : verdict(std::move(given)),
        world(itsWorld),
        shared(sibling != nullptr ? sibling->shared : std::make_shared<Raised>()) {}

  // Counts a raise of this error at a call site. `site` is 0 if the error came through a future.
  void noteRaise(SiteId site, bool reachesMainThread) {
    const std::lock_guard lock(mutex_);
    if (reachesMainThread) {
      raisedInMain = true;
    }
    raised = true;
    const Millis now = steadyMillis();
    Raises& raises = bySite_.try_emplace(site, Raises{.first = now}).first->second;
    retried = retried || (++raises.count >= kRetries && now - raises.first >= kRetryTime);
  }

  // Returns whether the caller is to print the whole message, which each host needs only once.
  bool takeTurnToPrint() {
    return printsWhole && !shared->isPrinted.exchange(true);
  }

  const Verdict verdict;
  const WorldId world; // This says which communicator's ranks the verdict refers to.
  // These two are set before other threads see this object.
  bool printsWhole = true;
  std::string shortForm;
  // This is set once every rank knows the verdict and has run on_hang. Until then, calls wait.
  std::atomic<bool> released{false};
  // Once this is set, no thread is interrupted any more. Calls on the failed groups still raise.
  std::atomic<bool> closed{false};
  std::atomic<bool> isSurvived{false}; // The job has made calls since the error, so it recovered.
  // This says why the process exits where it would have raised, and is null if it raises.
  std::atomic<const char*> exitReason{nullptr};
  std::atomic<bool> mayAbort{true};
  struct Raised {
    std::atomic<bool> anywhere{false};
    std::atomic<bool> inMain{false};
    std::atomic<bool> isPrinted{false};
  };
  const std::shared_ptr<Raised> shared; // All copies of one hang, from any coordinator, share this.
  std::atomic<bool>& raised = shared->anywhere;
  // The main thread is tracked apart, as it would use spoiled tensors even if another has raised.
  std::atomic<bool>& raisedInMain = shared->inMain;
  // This is set once the job keeps catching the error and repeating a call, so the rank must exit.
  std::atomic<bool> retried{false};

 private:
  static constexpr int kRetries = 3;
  struct Raises {
    Millis first = 0;
    int count = 0;
  };

  std::mutex mutex_; // This guards bySite_, since any thread may raise.
  std::map<SiteId, Raises> bySite_;
};

} // namespace watchdog
