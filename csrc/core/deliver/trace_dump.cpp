#include "core/deliver/trace_dump.h"

#include <pthread.h>

#include "core/base/detached.h"

namespace watchdog {
namespace {

// This is our pid while a dump runs. A flag would make a forked child wait for its parent's dump.
std::atomic<int> dumpingProcess{0};
std::atomic<uint64_t> importingThread{0};

} // namespace

DoneFlag startTraceDump(std::shared_ptr<Lane> lane, bool withStacks) {
  // Two dumps at once would write the same file.
  if (dumpingProcess.exchange(os().pid()) == os().pid()) {
    return nullptr;
  }
  const std::shared_ptr<void> dumping(nullptr, [](void*) {
    importingThread = 0;
    dumpingProcess = 0;
  });
  return startFlagged("watchdog-dump", [lane = std::move(lane), withStacks, dumping] {
    // We dump without stacks first, as the launcher may end this rank before stacks are ready.
    if (lane->dumpAsAtTimeout(false) && withStacks) {
      runBounded("watchdog-dump", kDumpStacksTime, [lane, dumping] {
        importingThread = pthread_self();
        lane->dumpAsAtTimeout(true);
      });
    }
  });
}

void awaitTraceDumps(const std::function<void(uint64_t)>& interrupt) {
  const auto isOver = [] { return dumpingProcess != os().pid(); };
  pollUntil(kLongestDump, isOver);
  for (Millis spent = 0; spent < kLongestDump && !isOver(); spent += kInterruptDumpEvery) {
    if (const uint64_t thread = importingThread) {
      interrupt(thread);
    }
    pollUntil(kInterruptDumpEvery, isOver);
  }
}

} // namespace watchdog
