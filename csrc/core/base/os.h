#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "core/base/timing.h"

namespace watchdog {

class Timer {
 public:
  virtual ~Timer() = default;
  // Replaces any earlier setting. A delay of 0 stops the timer.
  virtual void set(int64_t nanos) = 0;
  // Returns whether the timer has fired since it was last set or read.
  virtual bool read() = 0;
  // Returns -1 if the job has closed the descriptor behind our back.
  virtual int descriptor() const = 0;
};

// The core reaches the clock, threads and its process through this class, so tests can fake them.
class OperatingSystem {
 public:
  virtual Millis now();
  virtual Micros nowInMicros();
  virtual void sleep(int64_t micros);
  virtual bool waitFor(const std::future<void>& future, Millis limit);
  virtual std::unique_ptr<Timer> makeTimer();
  // A bell is a timer that is only ever set to fire at once, which spares it a timer interrupt.
  virtual std::unique_ptr<Timer> makeBell();

  // Starts a thread that nobody joins, and on which none of the job's signals can land.
  virtual void startThread(const char* name, std::function<void()> work);
  // Returns the callback that this thread runs several times a second while it awaits a helper.
  virtual std::function<void()>& tickWhileWaiting();

  virtual int pid();
  virtual std::string hostName();
  // Two processes get the same number if and only if they can see each other's pids.
  virtual uint64_t pidSpace();
  virtual uint64_t randomNumber();
  virtual std::string readFile(const std::string& path, size_t limit);
  virtual std::vector<int> listIds(const std::string& folder);
  virtual void writeToStderr(std::string_view text);
  // Ends the process without running its exit hooks, and never returns.
  virtual void exit(int code);

  std::atomic<int> runningAborts{0}; // This counts the threads named watchdog-abort.
};

OperatingSystem& os();
// Only tests replace the operating system. Null brings Linux back.
void setOs(OperatingSystem* replacement);

} // namespace watchdog
