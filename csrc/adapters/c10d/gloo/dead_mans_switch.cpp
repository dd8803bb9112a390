// The watchdog postpones Gloo's own timeout, so a wait would last for ever if the monitor thread
// died or blocked. The thread in this file fails a wait that has lasted a whole timeout since the
// monitor's last sign of life. It prints nothing, and takes no lock that the monitor takes.
#include <pthread.h>

#include "adapters/c10d/gloo/gloo_lane.h"
#include "core/base/detached.h"
#include "core/base/fault.h"

namespace watchdog {
namespace {

constexpr const char* kSwitchName = "watchdog-switch";

// Measures how long one wait has lasted while the monitor gave no sign of life.
struct WaitClock {
  uint64_t wait = 0; // This identifies the wait, and is 0 while there is none.
  Millis since = 0;

  Millis advance(uint64_t current, Millis now) {
    since = std::exchange(wait, current) != current || current == 0 ? now : since;
    return now - since;
  }
};

struct Covered {
  std::weak_ptr<GlooLane> lane;
  Millis monitorSeenAt = 0;
  WaitClock collective;
  WaitClock transfer;
};

struct DeadMansSwitch {
  void run();

  std::mutex mutex; // This guards the members below.
  std::vector<Covered> arrivals;
  bool isRunning = false;
};

DeadMansSwitch* switchOfProcess = [] {
  pthread_atfork(nullptr, nullptr, [] { switchOfProcess = new DeadMansSwitch; });
  return new DeadMansSwitch; // This is never freed, because its thread outlives static destructors.
}();

// Times out the group's calls if they are overdue. Returns false once it needs no more checks.
bool checkLane(Covered& covered, Millis now) {
  const auto lane = covered.lane.lock();
  if (!lane || lane->recorder->monitorHasEnded) {
    return false;
  }
  const Millis seenAt = lane->recorder->monitorSeenAt;
  if (std::exchange(covered.monitorSeenAt, seenAt) != seenAt) {
    covered = {lane, seenAt};
    return true;
  }
  const auto isLate = [&](WaitClock& clock, uint64_t wait, bool isTransfer) {
    return clock.advance(wait, now) >=
           std::max(lane->recorder->lastGrant(*lane, isTransfer), kLongestPauseOfMonitor);
  };
  const Millis transferSince = lane->transfersWaitSince();
  // Torch's timeout applies to each message, and one given to enable() to the whole call.
  const auto isStuck = [&] {
    return lane->recorder->givenTimeout(*lane) != kNever ||
           lane->messageAge().value_or(0) >= lane->torchTimeout;
  };
  if ((isLate(covered.collective, lane->isHeldUp() ? 0 : lane->oldestMovedCall(0), false) &&
       isStuck()) ||
      isLate(covered.transfer, transferSince != kNever ? transferSince : 0, true)) {
    try {
      // Closing Gloo's connections may block, so another thread does it.
      startDetached("watchdog-timer", [lane] { lane->timeOut(); });
    } catch (const std::system_error&) {
      lane->timeOut(); // No thread can be started, so this one does the work.
    }
    return false;
  }
  return true;
}

void DeadMansSwitch::run() {
  std::vector<Covered> all;
  // `now` adds up only planned sleeps, so a suspension of the process uses up no timeout.
  for (Millis now = 0, sleep = 0;; now += sleep, sleepFor(sleep)) {
    {
      const std::lock_guard lock(mutex);
      all.insert(all.end(), arrivals.begin(), arrivals.end());
      arrivals.clear();
      if (all.empty()) {
        isRunning = false;
        return;
      }
    }
    std::erase_if(all, [&](Covered& each) { return !checkLane(each, now); });
    sleep = kLongestSwitchSleep;
    for (const Covered& each : all) {
      if (const auto lane = each.lane.lock()) {
        const Millis grant = std::min(
            lane->recorder->lastGrant(*lane, false), lane->recorder->lastGrant(*lane, true));
        sleep = std::clamp(grant / 16, kShortestSwitchSleep, sleep);
      }
    }
  }
}

} // namespace

void GlooLane::armDeadMansSwitch() {
  DeadMansSwitch& own = *switchOfProcess;
  const std::lock_guard lock(own.mutex);
  own.arrivals.push_back({self()});
  try {
    if (!own.isRunning) {
      startDetached(kSwitchName, [&own] { own.run(); });
      own.isRunning = true;
    }
  } catch (const std::system_error& error) {
    reportFault(kSwitchName, error.what());
  }
}

} // namespace watchdog
