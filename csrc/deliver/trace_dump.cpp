#include "deliver/trace_dump.h"

#include <unistd.h>

#include "base/errand.h"

namespace watchdog {
namespace {

constexpr Millis kReadingTime = 40;
constexpr Millis kLongestDump = 15'000; // as torch allows its own

std::atomic<int> dumpingProcess{0}; // a pid, because a fork inherits it

} // namespace

std::shared_ptr<std::atomic<bool>> startTraceDump(std::shared_ptr<Lane> lane, bool withStacks) {
  // They would write the same file.
  if (dumpingProcess.exchange(getpid()) == getpid()) {
    return nullptr;
  }
  auto isRead = std::make_shared<std::atomic<bool>>(false);
  startErrand("watchdog-dump", [lane = std::move(lane), withStacks, isRead] {
    // The launcher may end this rank before the dump with stacks is written.
    if (lane->dumpAsAtTimeout(false) && withStacks) {
      runErrand("watchdog-dump", kReadingTime, [lane] {
        lane->dumpAsAtTimeout(true);
        dumpingProcess = 0;
      });
    } else {
      dumpingProcess = 0;
    }
    *isRead = true;
  });
  return isRead;
}

void awaitTraceDumps() {
  pollUntil(kLongestDump, [] { return dumpingProcess != getpid(); });
}

} // namespace watchdog
