#pragma once

#include <memory>

#include "core/monitor/adapter.h"
#include "core/monitor/monitor.h"

namespace watchdog {

// A Runtime is the watchdog of this process, from enable() to disable(). The GIL guards the current
// one, so whoever releases the GIL keeps a copy.
struct Runtime {
  std::shared_ptr<Recorder> recorder;
  std::shared_ptr<Monitor> monitor;

  // Returns an empty Runtime if the watchdog is off, has failed, or belongs to a fork's parent.
  static Runtime current();
  // Returns the process's Runtime. Tests that simulate many processes swap it for each.
  static Runtime& ofProcess();
  // Returns the latest verdict that concerned this rank, even if the watchdog has failed since.
  static std::shared_ptr<Incident> latestIncident();

  // The main thread's signal handler calls these three: to wait until all ranks are ready, to take
  // the error that it must raise, or to raise that error in other threads instead.
  static void holdInterrupt();
  // This works even after the watchdog has failed, or an NCCL abort could spoil tensors silently.
  static std::shared_ptr<Incident> takeInterrupt();
  static void deflectInterrupt();

  // Starts the watchdog, or gives the running one these settings.
  static void start(const Settings& settings, Rank rank, Network& network = Network::real());
  static void stop();
  // Stops the watchdog after Python's shutdown, and tells the peers that this rank has finished.
  static void finish();

  // Registers an adapter for the life of the process. The adapter first runs at the next start().
  static void add(Adapter& adapter);

  explicit operator bool() const {
    return recorder != nullptr;
  }
};

} // namespace watchdog
