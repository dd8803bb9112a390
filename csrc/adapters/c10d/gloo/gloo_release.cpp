// This file has the methods of GlooLane that free waiters. Gloo's abort() and shutdown() free none.
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <climits>

#include "adapters/c10d/gloo/gloo_lane.h"
#include "core/base/detached.h"
#include "core/base/fault.h"
#include "core/host/host.h"

namespace watchdog {

namespace gloo = torch_private::gloo;

namespace {

using GlooPtr = c10::intrusive_ptr<c10d::ProcessGroupGloo>;

GlooPtr asGloo(const c10::intrusive_ptr<c10d::Backend>& backend) {
  return c10::static_intrusive_pointer_cast<c10d::ProcessGroupGloo>(backend);
}

// Posts a receive that nobody answers on each network device. When such a trap times out, Gloo
// closes that device's connections, which fails every call on them.
std::vector<WorkPtr> setTraps(c10d::ProcessGroupGloo& backend) {
  std::vector<WorkPtr> traps;
  traps.reserve(gloo::contexts(backend).size());
  std::vector<at::Tensor> buffer{at::empty({1}, at::kByte)};
  for (size_t device = 0; device < gloo::contexts(backend).size(); ++device) {
    traps.push_back(backend.recvAnysource(buffer, INT_MAX - static_cast<int>(device)));
  }
  return traps;
}

void springTraps(const std::vector<WorkPtr>& traps) {
  for (const WorkPtr& trap : traps) {
    try {
      trap->wait(std::chrono::milliseconds(kTrapTimeout));
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): the timeout is the purpose
    }
  }
}

// Fails the Work's waiters. Gloo's worker later finishes it a second time, which is harmless.
void cutShort(c10d::Work& work) {
  const std::lock_guard lock(gloo::workMutex(work));
  if (!std::exchange(gloo::isCompleted(work), true)) {
    gloo::error(work) = std::make_exception_ptr(std::runtime_error("cut short by the watchdog"));
    gloo::completion(work).notify_all();
  }
}

// Keeps a backend until all copies of the result are gone and `isIdle` holds. The last copy may go
// on one of the backend's workers, which cannot join itself, so another thread frees the backend.
std::shared_ptr<void> freeOnceIdle(GlooPtr backend, std::function<bool()> isIdle) {
  const auto free = [kept = backend.release(), isIdle = std::move(isIdle)] {
    pollUntil(kNever, isIdle);
    if (!processHost().isFinalizing()) { // The backend's store may need Python.
      GlooPtr::reclaim(kept);
    }
  };
  return {nullptr, [free](void*) {
            try {
              startDetached("watchdog-free", free);
            } catch (const std::system_error&) { // NOLINT(bugprone-empty-catch): the backend stays
            }
          }};
}

} // namespace

GlooLane::Works GlooLane::unfinishedWorks(c10d::ProcessGroupGloo& backend, uint64_t after) {
  const std::lock_guard lock(gloo::queueMutex(backend));
  const auto isWanted = [&](const auto& work) {
    return work && (after == 0 || gloo::callNumber(*work) > after);
  };
  // The search starts at the newest Work, because the queue may be long.
  const auto& queued = gloo::queued(backend);
  Works works(std::find_if_not(queued.rbegin(), queued.rend(), isWanted).base(), queued.end());
  std::ranges::copy_if(gloo::running(backend), std::back_inserter(works), isWanted);
  return works;
}

// Returns whether the group has failed for all its sends and receives. If it failed only because
// one peer has left, those between the other ranks may go on.
bool GlooLane::hasFailedForTransfers() const {
  return hasFailed() && failureOf({.op = Op::Send, .peer = info.self});
}

void GlooLane::release() {
  const GlooPtr backend = asGloo(lockBackend());
  Sleepers sleepers;
  {
    const std::lock_guard lock(sleepersMutex_);
    sleepers = sleepers_;
  }
  for (const auto& work : backend ? unfinishedWorks(*backend) : Works{}) {
    cutShort(*work);
  }
  for (const Sleeper& sleeper : sleepers) {
    if (const auto own = failureOf(sleeper.call)) {
      sleeper.free(own);
    }
  }
  if (!hasFailedForTransfers()) {
    return;
  }
  const auto note = c10::make_scope_exit([&] { hasClosed_ = true; });
  if (backend && !isWedged()) {
    springTraps(setTraps(*backend));
  }
}

void GlooLane::awaitClosing() const {
  pollUntil(kClosingTime, [&] { return hasClosed_ || !hasFailedForTransfers(); });
}

// A call never ends if our crash handler has put Gloo's thread to sleep, or if its connection
// closed in mid-message. The backend then counts as drained once no worker runs and no data moves.
bool GlooLane::isDrained() const {
  const GlooPtr backend = asGloo(lockBackend());
  return !backend || (hasClosed_ && unfinishedWorks(*backend).empty()) ||
         ((hasClosed_ || isWedged()) && traffic().quietFor >= kClosingTime);
}

void GlooLane::retire() {
  if (!hasFailed()) {
    standDown();
    return;
  }
  noteGlooRetired();
  GlooPtr backend = asGloo(lockBackend());
  if (!backend) {
    return;
  }
  if (hasFaulted() && !hasFailedForTransfers()) {
    standDown(); // Only the watchdog is stopping, so Gloo just gets its timeouts back.
  } else if (!isWedged()) {
    springTraps(setTraps(*backend));
  }
  // We leak the backend, whose destructor would hang on a thread that our crash handler holds.
  if (isWedged()) {
    backend.release();
    return;
  }
  const auto isIdle = [own = backend.get()] { return unfinishedWorks(*own).empty(); };
  if (!pollUntil(kDrainingTime, isIdle)) {
    const auto share = freeOnceIdle(backend, isIdle);
    for (const auto& work : unfinishedWorks(*backend)) {
      work->getFuture()->addCallback([share](c10::ivalue::Future&) {}, false);
    }
    backend.reset(); // Only freeOnceIdle's thread may drop the last reference.
  }
}

void GlooLane::standDown() {
  catchesCrashes_ = false;
  const auto hasSleepers = [&] {
    const std::lock_guard lock(sleepersMutex_);
    return !sleepers_.empty();
  };
  const GlooPtr backend = hasMovedDeadlines_ && !hasFailedForTransfers() && !isWedged() &&
                                  (hasPendingCalls() || hasSleepers())
                              ? asGloo(lockBackend())
                              : nullptr;
  if (backend && !isKeepingTime_.exchange(true)) {
    // The thread holds only the dummy receives, since holding the backend would keep that alive.
    const auto keep = [lane = self(), traps = setTraps(*backend)] {
      lane->keepTime(traps);
      lane->isKeepingTime_ = false;
    };
    try {
      startDetached("watchdog-timer", keep);
    } catch (const std::system_error&) {
      keep(); // No thread can be started, so this one does the work.
    }
  }
}

uint64_t GlooLane::oldestMovedCall(uint64_t from) const {
  for (uint64_t index = ring.nextPending(from); index != 0 && !hasFailed();
       index = ring.nextPending(index + 1)) {
    if (const auto record = ring.read(index);
        record && record->isPending() && !record->signature.timed) {
      return index;
    }
  }
  return 0;
}

Millis GlooLane::transfersWaitSince() {
  const std::lock_guard lock(sleepersMutex_);
  Millis oldest = kNever;
  for (const Sleeper& sleeper : sleepers_) {
    oldest = std::min(oldest, sleeper.movedSince);
  }
  return oldest;
}

void GlooLane::timeOut() {
  passesErrors = true; // The monitor is gone, so Gloo's errors reach the job without a diagnosis.
  if (const GlooPtr backend = asGloo(lockBackend())) {
    springTraps(setTraps(*backend));
  }
}

// After the watchdog has stopped, this enforces the Gloo timeouts that we had postponed.
void GlooLane::keepTime(const std::vector<WorkPtr>& traps) {
  const uint64_t last = ring.newest();
  uint64_t index = oldestMovedCall(0);
  for (Millis since = steadyMillis();; sleepFor(kCheckBackendEvery)) {
    const uint64_t before = std::exchange(index, index != 0 ? oldestMovedCall(index) : 0);
    since = index != before || isHeldUp() ? steadyMillis() : since;
    const Millis due = index != 0 && index <= last ? since + torchTimeout : kNever;
    const Millis transferDue = transfersWaitSince() + torchTimeoutOf(true);
    if (std::min(due, transferDue) >= kNever || hasFailedForTransfers()) {
      return;
    }
    if (steadyMillis() > transferDue ||
        (steadyMillis() > due && messageAge().value_or(0) >= torchTimeout)) {
      springTraps(traps);
      return;
    }
  }
}

} // namespace watchdog
