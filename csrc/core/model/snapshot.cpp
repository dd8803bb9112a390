#include "core/model/snapshot.h"

#include <algorithm>

#include "core/base/text.h"

namespace watchdog {
namespace {

template <typename Items, typename Id>
const typename Items::value_type* withId(const Items& items, Id id) {
  return findFirst(items, [&](const auto& item) { return item.id == id; });
}

} // namespace

const Call* LaneState::callAt(uint64_t slot) const {
  const auto call =
      std::ranges::partition_point(calls, [&](const Call& each) { return each.slot < slot; });
  return call != calls.end() && call->slot == slot ? &*call : nullptr;
}

const TransferSequence* LaneState::sequence(Op op, Rank peer, int64_t tag) const {
  return findFirst(sequences, [&](const TransferSequence& each) {
    return each.tag == tag && each.last.signature.op == op && each.last.signature.peer == peer;
  });
}

bool Wait::isOverdue() const {
  // A backend's error that mentions a timeout means that torch's own timeout has passed.
  return counted >= limit || contains(error, "imed out") || contains(error, "timeout");
}

const LaneState* Snapshot::lane(LaneId id) const {
  return withId(lanes, id);
}

const Wait* Snapshot::wait(WaitId id) const {
  return withId(waits, id);
}

bool Snapshot::waitsOutside() const {
  return std::ranges::count(waits, WaitKind::Outside, &Wait::kind) > 0;
}

const ThreadState* Snapshot::thread(uint32_t id) const {
  return id == 0 ? nullptr : withId(threads, id);
}

const ThreadState* Snapshot::mainThread() const {
  return findFirst(threads, &ThreadState::main);
}

// This is a global, as a child forked while a local static is initialized would hang on its lock.
static const Stack* const kUnknownStack = new Stack;

const Stack& Snapshot::site(SiteId id) const {
  const Site* found = withId(sites, id);
  return found != nullptr ? found->stack : *kUnknownStack;
}

void forEachStack(Snapshot& snapshot, const std::function<void(Stack&)>& visit) {
  visit(snapshot.crash.stack);
  for (Site& site : snapshot.sites.edit()) {
    visit(site.stack);
  }
  for (ThreadState& thread : snapshot.threads.edit()) {
    visit(thread.stack);
  }
  for (WorkerState& worker : snapshot.workers) {
    visit(worker.stack);
  }
  for (Awaited& awaited : snapshot.awaited) {
    visit(awaited.stack);
  }
  for (SeenException& seen : snapshot.rankContext.edit().exceptions) {
    visit(seen.stack);
  }
}

} // namespace watchdog
