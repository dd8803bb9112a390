#include "core/base/detached.h"

#include <algorithm>

#include "core/base/backoff.h"
#include "core/base/fault.h"

namespace watchdog {
namespace {

// Once we have postponed torch's timeout, only the timer and abort threads can free a waiting rank.
// Their work is safe to repeat, so it is tried again after an exception.
int triesFor(std::string_view name) {
  return name == "watchdog-timer" || name == "watchdog-abort" ? 3 : 1;
}

void tickIfAsked() {
  if (const auto& tick = os().tickWhileWaiting()) {
    tick();
  }
}

} // namespace

void awaitAborts(Millis limit) {
  pollUntil(limit, [] { return os().runningAborts == 0; });
}

void startDetached(const char* name, std::function<void()> work) {
  std::shared_ptr<void> counted;
  if (std::string_view(name) == "watchdog-abort") {
    ++os().runningAborts;
    counted = {&os().runningAborts, [](std::atomic<int>* count) { --*count; }};
  }
  os().startThread(name, [name, counted, work = std::move(work)] {
    // catch (...) would be wrong: Python unwinds a thread that wants the GIL during shutdown.
    for (int tries = triesFor(name); tries > 0; --tries) {
      try {
        failIfInjected(name);
        work();
        return;
      } catch (const std::exception& error) {
        reportFault(name, error.what());
      }
    }
  });
}

DoneFlag startFlagged(const char* name, std::function<void()> work) {
  auto done = std::make_shared<std::atomic<bool>>(false);
  startDetached(name, [done, work = std::move(work)] {
    work();
    *done = true;
  });
  return done;
}

bool runBounded(const char* name, Millis limit, std::function<void()> work) {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> outcome = done->get_future();
  startDetached(name, [done, work = std::move(work)] {
    work();
    done->set_value();
  });
  for (const Millis deadline = steadyMillis() + limit;;) {
    const Millis left = deadline - steadyMillis();
    const bool isReady = os().waitFor(outcome, std::min(left, kTickWhileBlocked));
    tickIfAsked();
    if (isReady || left <= kTickWhileBlocked) {
      return isReady;
    }
  }
}

void sleepFor(Millis time) {
  os().sleep(time * 1000);
}

bool pollUntil(Millis limit, const std::function<bool()>& done) {
  const Millis deadline = steadyMillis() + limit;
  for (Backoff pause; !done();) {
    if (steadyMillis() >= deadline) {
      return false;
    }
    os().sleep(pause.grow(kPollGapsMicros));
    tickIfAsked();
  }
  return true;
}

} // namespace watchdog
