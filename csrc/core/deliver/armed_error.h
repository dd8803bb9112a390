#pragma once

#include <memory>
#include <mutex>

#include "core/host/host.h"
#include "core/record/recorder.h"

namespace watchdog {

// The error that the main thread raises when it is interrupted. The monitor arms it, possibly
// before its verdict is released; any thread may use the rest.
class ArmedError {
 public:
  // With `isForAbort`, the main thread must raise even if another thread has.
  void arm(const std::shared_ptr<Incident>& incident, bool isForAbort);
  void disarm(const std::shared_ptr<Incident>& incident);

  // The signal's handler has found a save under way, and has not raised.
  void defer();
  // Whether the main thread needs another signal for this incident.
  bool isDeferred(const std::shared_ptr<Incident>& incident) const;

  // Waits for its verdict's release, without the GIL.
  void hold(const Recorder& recorder) const;
  // The incident that the interrupted main thread must raise, if that is still due.
  std::shared_ptr<Incident> take(SiteId site);
  // The main thread is an actor's, and must not raise. Other threads that have made calls do in its
  // place, once the verdict is released.
  void deflect(Recorder& recorder, Host& host);
  // Where the main thread took this incident, or 0.
  SiteId takenAt(const std::shared_ptr<Incident>& incident) const;

 private:
  std::shared_ptr<Incident> incident() const;
  bool isDue() const; // under the lock

  mutable std::mutex mutex_; // for all below; an Incident's lock may follow it
  std::shared_ptr<Incident> incident_;
  bool isForAbort_ = false;
  bool isDeferred_ = false;
  SiteId takenAt_ = 0;
};

} // namespace watchdog
