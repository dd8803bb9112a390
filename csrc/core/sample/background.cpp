#include "core/sample/background.h"

#include "core/base/detached.h"
#include "core/sample/file_locks.h"

namespace watchdog {

Background inspectBackground(Host& host, const Inspection& inspection, bool withActivity) {
  constexpr Millis kPatience = 150;
  static OneAtATime python;
  const auto fromPython = [&host, withActivity] { return host.background(withActivity); };
  Background background =
      inspection.isGilKept
          ? Background{}
          : python.ask("watchdog-gil", kPatience, fromPython).value_or(Background{});
  if (!withActivity) {
    return background;
  }
  std::vector<int> blocked;
  for (const Inspection::Thread& thread : inspection.threads) {
    if (thread.state.activity == Activity::OnLock && (thread.state.main || thread.state.id != 0)) {
      blocked.push_back(thread.tid);
    }
  }
  const auto locks = askBounded("watchdog-look", kPatience, [blocked] {
    Background found{.heldLocks = heldFileLocks()};
    for (auto tid = blocked.begin(); tid != blocked.end() && found.awaitedLock.empty(); ++tid) {
      found.awaitedLock = awaitedFileLock(*tid);
    }
    return found;
  });
  if (locks) {
    background.heldLocks = locks->heldLocks;
    background.awaitedLock =
        locks->awaitedLock.empty() ? background.awaitedLock : locks->awaitedLock;
  }
  return background;
}

void addInspected(Background inspected, bool isWitness, Background& recorded) {
  inspected.progress = std::move(recorded.progress);
  inspected.subjects = std::move(recorded.subjects);
  auto& exceptions = inspected.exceptions;
  exceptions.insert(exceptions.end(), recorded.exceptions.begin(), recorded.exceptions.end());
  if (!isWitness) {
    inspected.buckets.clear();
    inspected.counters.clear();
  }
  recorded = std::move(inspected);
}

} // namespace watchdog
