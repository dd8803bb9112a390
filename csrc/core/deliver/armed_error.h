#pragma once

#include <memory>
#include <mutex>

#include "core/host/host.h"
#include "core/record/recorder.h"

namespace watchdog {

// Holds the error that the main thread raises when our signal interrupts it. The monitor arms it,
// possibly before all ranks are ready. Any thread may call the other methods.
class ArmedError {
 public:
  // Sets the error to raise. With `isForAbort`, the main thread raises even if another thread has.
  void arm(const std::shared_ptr<Incident>& incident, bool isForAbort);
  void disarm(const std::shared_ptr<Incident>& incident);

  // Notes that the signal's handler has found a checkpoint being written, and has not raised.
  void defer();
  // Returns whether the main thread needs another signal for this incident.
  bool isDeferred(const std::shared_ptr<Incident>& incident) const;

  // Waits, without the GIL, until all ranks are ready and the armed error may be raised.
  void hold(const Recorder& recorder) const;
  // Returns the hang that the signalled main thread must raise now, or null if there is none.
  std::shared_ptr<Incident> take(SiteId site);
  // Raises the error in the other threads that have made calls. This is for a Ray worker, whose
  // idle main thread would be ended by an error.
  void deflect(Recorder& recorder, Host& host);
  // Returns the id of the stack that the main thread had when it raised this error, or 0.
  SiteId takenAt(const std::shared_ptr<Incident>& incident) const;

 private:
  std::shared_ptr<Incident> incident() const;
  bool isDue() const; // Call this only with `mutex_` held.

  // This guards all fields below. An Incident's lock may be taken under it.
  mutable std::mutex mutex_;
  std::shared_ptr<Incident> incident_;
  bool isForAbort_ = false;
  bool isDeferred_ = false;
  SiteId takenAt_ = 0;
};

} // namespace watchdog
