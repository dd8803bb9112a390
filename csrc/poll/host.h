#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "model/snapshot.h"

namespace watchdog {

// What the core needs of the Python process that it lives in. It outlives every thread.
class Host {
 public:
  struct ThreadStack {
    uint64_t ident = 0;
    Stack stack;
  };
  struct NamedThread {
    uint64_t ident = 0;
    int tid = 0;
    bool daemon = false;
    std::string name;
  };

  virtual ~Host() = default;

  // These need no GIL.
  virtual std::vector<ThreadStack> stacks() = 0;
  virtual std::optional<WorkerState> workerAt(int pid) = 0;
  virtual uint64_t mainThread() = 0;
  virtual bool isFinalizing() = 0;
  // Makes the main thread run Delivery::takeInterrupt as soon as it can.
  virtual void signalMainThread() = 0;

  // These take the GIL, so they run as errands. They do nothing once Python is shutting down.
  virtual std::optional<std::vector<NamedThread>> threads() = 0;
  // Logs the text if it is the first to set `taken`.
  virtual void log(const std::string& text, std::atomic<bool>& taken) = 0;
  virtual void rescue(const std::string& reportJson) = 0;
  // For a thread that the signal does not reach. It does nothing if `isOver` is set by the time
  // that it has the GIL: the thread's ident may then be another's.
  virtual void raiseIn(
      uint64_t ident, std::string_view errorClass, const std::atomic<bool>* isOver) = 0;
};

} // namespace watchdog
