#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "core/base/os.h"
#include "core/base/time.h"

namespace watchdog {

// Runs work that may block for ever, as on the GIL, CUDA or a disk. Nobody joins its thread, so the
// work must own all that it uses. An exception in the work turns the watchdog off.
void startDetached(const char* name, std::function<void()> work);

using DoneFlag = std::shared_ptr<std::atomic<bool>>;
DoneFlag startFlagged(const char* name, std::function<void()> work);
// A null flag stands for work that was never started, which counts as done.
inline bool isDone(const DoneFlag& flag) {
  return !flag || *flag;
}

// Returns whether the work finished on its own thread within `limit`. Late work keeps running.
bool runBounded(const char* name, Millis limit, std::function<void()> work);

template <typename Work>
auto askBounded(const char* name, Millis limit, Work work) -> std::optional<decltype(work())> {
  auto answer = std::make_shared<decltype(work())>();
  if (!runBounded(name, limit, [answer, work = std::move(work)]() mutable { *answer = work(); })) {
    return std::nullopt;
  }
  return std::move(*answer);
}

// Runs a function on a helper thread with a time limit, but returns nothing at once while the
// previous one is still blocked. That keeps threads from piling up. An instance must be static.
class OneAtATime {
 public:
  template <typename Work>
  auto ask(const char* name, Millis limit, Work work) -> std::optional<decltype(work())> {
    if (asking_.exchange(os().pid()) == os().pid()) {
      return std::nullopt;
    }
    return askBounded(name, limit, [this, work = std::move(work)] {
      auto answer = work();
      asking_ = 0;
      return answer;
    });
  }

 private:
  // This is our pid while a function runs, so that a forked child is not blocked by its parent's.
  std::atomic<int> asking_{0};
};

// Waits for the threads that are aborting a backend, which are those named watchdog-abort.
void awaitAborts(Millis limit);

void sleepFor(Millis time);

bool pollUntil(Millis limit, const std::function<bool()>& done);

} // namespace watchdog
