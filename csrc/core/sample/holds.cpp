#include "core/sample/inspector.h"

namespace watchdog {
namespace {

// Work.wait() on NCCL only makes a stream wait. The thread is certainly blocked only if it is seen
// to read a GPU tensor or to synchronize.
Hold holdBehindStream(const Wait& wait, const Inspection::Thread& thread) {
  const Stack& stack = thread.state.stack;
  const Ticket own{wait.id};
  const Ticket read = thread.readsBehind;
  const bool readsIt = read.bits == own.bits || (read.lane() == own.lane() && !read.isTransfer() &&
                                                 !own.isTransfer() && read.index() > own.index());
  if (readsIt || (!stack.empty() && stack[0].known == KnownCode::AwaitsDevice)) {
    return wait.age >= kCertainAfter ? Hold::Certain : Hold::Likely;
  }
  const Activity activity = thread.state.activity;
  const bool mayBeInCuda = activity == Activity::Running || activity == Activity::OnLock ||
                           activity == Activity::KeepingGil || activity == Activity::Unknown;
  return mayBeInCuda || read ? Hold::Likely : Hold::None;
}

// Says how surely the thread is blocked on this call's future. A future made by then() or
// collect_all() cannot be traced to the call, so waiting on one gives only Hold::Likely.
Hold holdBehindFuture(const Wait& wait, const Inspection::Thread& thread) {
  const Stack& stack = thread.state.stack;
  if (thread.awaitedFuture.bits == wait.id) {
    return Hold::Certain;
  }
  const bool awaitsAnother = thread.awaitedFuture
                                 ? thread.awaitedFuture.lane() == Ticket{wait.id}.lane()
                                 : thread.state.activity == Activity::OnLock && !stack.empty() &&
                                       stack[0].known == KnownCode::AwaitsFuture;
  return awaitsAnother ? Hold::Likely : Hold::None;
}

void settleHolds(const Inspection& inspection, Snapshot& snapshot) {
  for (Wait& wait : snapshot.waits) {
    if (wait.hold != Hold::Likely) {
      continue;
    }
    const auto isIt = [&](const Inspection::Thread& each) {
      return each.state.id == wait.call.thread;
    };
    const auto seen = std::ranges::find_if(inspection.threads, isIt);
    const auto isBlockedElsewhere = [&](const Wait& other) {
      return other.call.thread == wait.call.thread && other.kind == WaitKind::Loader;
    };
    const LaneState* lane = snapshot.lane(wait.lane);
    if (lane != nullptr && lane->has(Trait::Polled)) {
      continue; // The code that polls Flight Recorder has already set this wait's hold.
    }
    Hold hold = Hold::None;
    if (seen != inspection.threads.end() && seen->still && lane != nullptr &&
        std::ranges::none_of(snapshot.waits, isBlockedElsewhere)) {
      hold = lane->has(Trait::OrderedByStream) ? holdBehindStream(wait, *seen)
                                               : holdBehindFuture(wait, *seen);
    }
    // A send or a receive that a stream waits for must not pass for one that nobody awaits.
    wait.hold = hold == Hold::None && wait.kind == WaitKind::Transfer ? Hold::Likely : hold;
  }
}

} // namespace

void addInspection(const Inspection& inspection, bool withActivity, Snapshot& snapshot) {
  if (withActivity) {
    settleHolds(inspection, snapshot);
  }
  snapshot.othersMayCall |= !inspection.knowsAllThreads;
  // Only a few threads with like stacks are listed, so that a large pool cannot crowd out others.
  constexpr size_t kMostAlike = 8;
  constexpr size_t kMostThreads = 64;
  std::map<uint64_t, size_t> alike;
  snapshot.threads.clear(); // A rank that cannot exit has already listed its main thread.
  for (const Inspection::Thread& thread : inspection.threads) {
    ThreadState state = thread.state;
    const auto holdsIt = [&](const Wait& wait) {
      return wait.hold != Hold::None && wait.call.thread == state.id;
    };
    state.mayCall = thread.mayCall && std::ranges::none_of(snapshot.waits, holdsIt);
    snapshot.othersMayCall |= state.mayCall;
    snapshot.inDebugger |= isInDebugger(state.stack);
    for (Wait& wait : snapshot.waits) {
      wait.hasHandler |= thread.mayCatch && wait.call.thread == state.id;
    }
    const bool isBusyNative = state.mayCall && state.stack.empty();
    if (state.main || state.id != 0 || (isBusyNative && snapshot.threads.size() < kMostThreads) ||
        (!state.stack.empty() && snapshot.threads.size() < kMostThreads &&
         ++alike[stackKey({state.stack.front(), state.stack[state.stack.size() > 2 ? 2 : 0]})] <=
             kMostAlike)) {
      snapshot.threads.push_back(std::move(state));
    }
  }
  snapshot.workers = inspection.workers;
  snapshot.awaited = inspection.awaited;
}

} // namespace watchdog
