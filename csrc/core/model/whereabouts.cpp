#include "core/model/snapshot.h"

namespace watchdog {

Millis longestSection(const Snapshot& snapshot) {
  Millis longest = 0;
  for (const Wait& wait : snapshot.waits) {
    if (wait.kind == WaitKind::Section && wait.limit != kNever && !wait.isOverdue()) {
      longest = std::max(longest, wait.limit);
    }
  }
  return longest;
}

const Wait* regionOf(const Snapshot& snapshot, WaitKind kind) {
  const Wait* innermost = nullptr;
  for (const Wait& wait : snapshot.waits) {
    if (wait.kind == kind && (innermost == nullptr || !innermost->isOverdue())) {
      innermost = &wait;
    }
  }
  return innermost;
}

const ThreadState* busyThread(const Snapshot& snapshot) {
  for (const Wait& wait : snapshot.waits) {
    const ThreadState* thread = snapshot.thread(wait.call.thread);
    if (!wait.isCall() && wait.isOverdue() && thread != nullptr) {
      return thread;
    }
  }
  const ThreadState* main = snapshot.mainThread();
  const bool joins = main != nullptr && (main->activity == Activity::AwaitingTask ||
                                         (!main->stack.empty() &&
                                          main->stack.front().file.ends_with("/threading.py") &&
                                          main->stack.front().function != "wait"));
  // If `awaited` already lists what the main thread waits for, the report starts from that thread.
  if (!joins || (!snapshot.awaited.empty() && !snapshot.waitsOutside())) {
    return main;
  }
  // The main thread only waits for another, so we pick one that has made calls or runs user code.
  const ThreadState* caller = findFirst(snapshot.threads, [](const ThreadState& each) {
    return !each.main && each.id != 0 && userFrame(each.stack) != nullptr;
  });
  const ThreadState* users = findFirst(snapshot.threads, [](const ThreadState& each) {
    return !each.main && std::ranges::any_of(each.stack, &Frame::user);
  });
  return caller != nullptr ? caller : users != nullptr ? users : main;
}

const Wait* outsideWaitOf(const Snapshot& snapshot) {
  const ThreadState* busy = busyThread(snapshot);
  const Wait* found = nullptr;
  for (const Wait& wait : snapshot.waits) {
    const auto isBehindIt = [&](const Wait& other) {
      return !other.isOwnAffair() && other.behind == wait.id;
    };
    if (wait.kind != WaitKind::Outside) {
      continue;
    }
    if (std::ranges::any_of(snapshot.waits, isBehindIt)) {
      return &wait;
    }
    // A side thread that waits in an unrelated communicator does not explain why the rank is late.
    if (wait.hold != Hold::None && (busy == nullptr || busy->id == wait.call.thread) &&
        (found == nullptr || wait.hold > found->hold)) {
      found = &wait;
    }
  }
  return found;
}

} // namespace watchdog
