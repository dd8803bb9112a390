#include "core/deliver/trace_dump.h"

#include <unistd.h>

#include "core/base/detached.h"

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
  const std::shared_ptr<void> dumping(nullptr, [](void*) { dumpingProcess = 0; });
  auto isRead = std::make_shared<std::atomic<bool>>(false);
  startDetached("watchdog-dump", [lane = std::move(lane), withStacks, isRead, dumping] {
    // The launcher may end this rank before the dump with stacks is written.
    if (lane->dumpAsAtTimeout(false) && withStacks) {
      runBounded("watchdog-dump", kReadingTime, [lane, dumping] { lane->dumpAsAtTimeout(true); });
    }
    *isRead = true;
  });
  return isRead;
}

void awaitTraceDumps() {
  pollUntil(kLongestDump, [] { return dumpingProcess != getpid(); });
}

} // namespace watchdog
