// This file has the methods of NcclLane that abort NCCL and manage torch's timeouts.
#include <future>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "adapters/c10d/nccl/nccl_lane.h"
#include "core/base/detached.h"
#include "core/base/fault.h"
#include "core/deliver/retire.h"

namespace watchdog {

bool NcclLane::replacesDeadline() const {
  const bool hasDeadline = torchTimeout != kNever || recorder->givenTimeout(*this) != kNever;
  return hasDeadline && keepsDeadline() && !isMonitorLost();
}

// If the monitor thread has died or is blocked, torch's timeouts must end a stuck call again.
bool NcclLane::isMonitorLost() const {
  return steadyMillis() - recorder->monitorSeenAt >=
         std::max(kShortestMonitorLoss, recorder->lastGrant(*this, false) - kLease);
}

// Turns torch's own watchdog off or on. It stays off for a group that we have failed, and comes
// back on when the GPU itself has failed, which we leave to torch.
void NcclLane::setSilent(bool silent) {
  const std::lock_guard lock(silenceMutex_);
  // Python frees the group at exit, after which we could not turn torch's watchdog back on in a
  // backend that lives on. An exiting process therefore leaves it on.
  silent = silent && recorder->processState().life != Life::Exiting;
  (silent || hasFailed()) && !hasGpuFailed() ? backend_->silence() : backend_->restore();
}

void NcclLane::setDeviceOfThread() const {
  const int device = device_ >= 0 ? device_.load() : recorder->processState().device;
  succeeded(device >= 0 ? cudaSetDevice(device) : cudaSuccess);
}

void NcclLane::abort() {
  const std::lock_guard lock(abortMutex_);
  if (const auto alive = lockBackend()) {
    try {
      setDeviceOfThread();
      if (quirks.isNonBlocking && launches_ > 0) {
        backend_->interruptPolling();
        pollUntil(kAbortTime, [&] { return launches_ == 0; });
      }
      backend_->abort();
    } catch (const std::exception&) {
      return; // The abort timed out. A rank that is still blocked will exit with the report.
    }
  }
  aborted_ = true;
}

void NcclLane::release() {
  const auto alive = lockBackend();
  Ending none = Ending::None;
  const Ending ending =
      alive && !backend_->hasEnded() && !hasGpuFailed() ? Ending::Abort : Ending::Shutdown;
  if (!ending_.compare_exchange_strong(none, ending) || ending != Ending::Abort) {
    return;
  }
  setSilent(true);
  for (const auto& lane : recorder->lanes()) {
    auto* other = dynamic_cast<NcclLane*>(lane.get());
    if (const auto itsAlive = other != nullptr ? other->lockBackend() : nullptr) {
      other->backend_->surviveOthersAbort();
    }
  }
  abort();
}

void NcclLane::abortAgain() {
  aborted_ = false;
  try {
    startDetached("watchdog-abort", [lane = self()] { lane->abort(); });
  } catch (const std::system_error& error) {
    reportFault("watchdog-abort", error.what());
  }
}

// All members must get the same result, or they would shrink in different ways. The result thus
// rests on whether the group has failed, and not on whether this rank's abort has begun.
bool NcclLane::holdOffAbort() {
  Ending none = Ending::None;
  if (!hasFailed()) {
    return ending_.compare_exchange_strong(none, Ending::Shrink) || none != Ending::Abort;
  }
  // Torch is about to end the old communicator, and must not do so while our abort is running.
  pollUntil(kAbortTime, [&] { return aborted_ || ending_ == Ending::Shutdown; });
  return false;
}

void NcclLane::allowAbort() {
  Ending shrink = Ending::Shrink;
  if (ending_.compare_exchange_strong(shrink, Ending::None) && hasFailed()) {
    retire(); // The group failed during the shrink, so its abort is still due.
  }
}

void NcclLane::shutDown(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  Ending none = Ending::None;
  if (hasFailed() || !ending_.compare_exchange_strong(none, Ending::Shutdown)) {
    retire();
    if (ending_ == Ending::Abort && !aborted_) {
      return; // A shutdown would hang, just as the abort does.
    }
  } else {
    backend_->detachFromOtherGroups();
  }
  // The shutdown thread drops its reference to the group before it signals its end, so that the
  // group is never destroyed on that thread.
  const auto task =
      std::make_shared<std::packaged_task<void()>>([held = group, lane = self()]() mutable {
        lane->setDeviceOfThread();
        std::exchange(held, {})->shutdown();
      });
  std::future<void> outcome = task->get_future();
  try {
    startDetached("watchdog-end", [task] { (*task)(); });
  } catch (const std::system_error&) {
    (*task)(); // No thread can be started, so this one does the work.
  }
  // After a verdict, we wait at most `patience` for the shutdown. Many groups may wait for the same
  // dead rank, so a shutdown that closely follows an abandoned one gets a tenth of the time.
  static std::atomic<Millis> gaveUpAt{-kNever};
  const Millis patience =
      kShutdownTimeAfterVerdict / (steadyMillis() - gaveUpAt < kNextShutdownWithin ? 10 : 1);
  Millis verdictAt = kNever;
  while (outcome.wait_for(std::chrono::milliseconds(kCheckBackendEvery)) !=
         std::future_status::ready) {
    verdictAt = recorder->hasHadVerdict ? std::min(verdictAt, steadyMillis()) : kNever;
    if (steadyMillis() - verdictAt >= patience) {
      gaveUpAt = steadyMillis();
      return;
    }
  }
  outcome.get();
}

bool NcclLane::refresh() {
  watchExtensions(recorder);
  if (const auto alive = lockBackend()) {
    checkCount();
  }
  if (closed) {
    // A coalescing block that an exception left open is dropped, or its calls would keep us alive.
    const std::lock_guard lock(callersMutex_);
    for (const PendingKernel::Call& call : std::exchange(block_, {}).calls) {
      mark(call.batch, kDone);
    }
    if (quirks.shutdownTimesOut && recorder->givenTimeout(*this) == kNever && !hasFailed()) {
      leaveCallsToShutdown();
    }
  }
  return poller->poll();
}

// Stops watching pending calls that nobody waits for, such as a spare receive, or that torch would
// not time out. The shutdown of nccl2 gives up on them without an error, so the job can finish.
void NcclLane::leaveCallsToShutdown() {
  const bool hasDeadline = torchTimeout != kNever && !quirks.blocksInWait;
  const auto leave = [&](Ticket ticket) {
    if (const auto record = read(ticket); record && !(hasDeadline && record->has(kAwaited))) {
      mark({ticket, 1}, kDone);
    }
  };
  const Ticket oldest = oldestPending();
  for (uint64_t index = oldest.index(); oldest && !oldest.isTransfer() && index <= ring.newest();
       ++index) {
    leave(Ticket::of(info.number, false, index));
  }
  for (const Transfers::Open& open : transfers.open(SIZE_MAX)) {
    leave(Ticket::of(info.number, true, open.index));
  }
}

bool NcclLane::dumpAsAtTimeout(bool withStacks) {
  const auto alive = lockBackend();
  if (!alive || (withStacks && !c10d::getCvarBool({"TORCH_INCLUDE_STACK_TRACE"}, true))) {
    return false;
  }
  setDeviceOfThread(); // The dump queries CUDA events.
  const RelaxedCapture relaxed;
  try {
    return backend_->dumpAsAtTimeout(withStacks);
  } catch (const std::exception&) {
    return false; // Torch's writer needs a folder in HOME, which may be read-only.
  }
}

void NcclLane::retire() {
  if (!hasFailed()) {
    standDown();
    return;
  }
  // This rank may be leaving before the verdict's own abort has begun, so we start it here.
  startDetached("watchdog-abort", [lane = self()] { lane->release(); });
  awaitWhileCallsEnd({self()}, kAbortTime, [&] { return aborted_ || ending_ == Ending::Shutdown; });
}

void NcclLane::standDown() {
  if (const auto alive = lockBackend()) {
    setSilent(false);
  }
}

Ticket NcclLane::oldestPending() const {
  Ticket oldest;
  // Collectives nearly always end in order, so the search stops at the newest that has ended.
  for (uint64_t index = ring.newest(); index >= ring.oldest(); --index) {
    const auto record = ring.read(index);
    if (!record || record->has(kDone)) {
      break;
    }
    oldest = record->isPending() ? Ticket::of(info.number, false, index) : oldest;
  }
  oldest = ring.hasBacklog() ? Ticket::of(info.number, false, ring.nextPending(0)) : oldest;
  const auto open =
      oldest || !transfers.isUsed() ? std::vector<Transfers::Open>{} : transfers.open(1);
  return open.empty() ? oldest : Ticket::of(info.number, true, open.front().index);
}

bool NcclLane::hasReached(uint64_t seq) const {
  for (uint64_t index = ring.newest(); index >= ring.oldest(); --index) {
    const auto record = ring.read(index);
    if (record && record->isPending() &&
        (record->seq < seq || (record->seq == seq && !record->has(kStarted)))) {
      return false;
    }
  }
  return true;
}

bool NcclLane::tend() {
  const auto alive = lockBackend();
  const Ticket oldest = oldestPending();
  if (!alive || !recorder->active || aborted_ || (closed && !hasPendingCalls())) {
    // We turn torch's watchdog back on even if another thread has done so, since the previous
    // tend() may have turned it off again.
    standDown();
    const std::lock_guard lock(callersMutex_);
    block_ = {}; // A coalescing block that an exception left open would keep this object alive.
    return false;
  }
  const bool replaces = replacesDeadline();
  // Under TORCH_NCCL_BLOCKING_WAIT, only the watchdog's timeout ends a call that nobody awaits.
  const bool renews = replaces && (!quirks.blocksInWait || recorder->givenTimeout(*this) != kNever);
  const auto torchsOldest = backend_->visitCalls(hasFailed() || (renews && oldest));
  // Only torch sees a call that was made directly on the backend, so its watchdog must stay on.
  const bool unseenIsLate = !oldest && torchsOldest.value_or(0) > kUnseenCallIsLateAfter;
  setSilent(renews && !unseenIsLate);
  if (oldest && torchsOldest && read(oldest).value_or(Record{}).signature.op == Op::Barrier) {
    // A barrier's launch does not return until the barrier ends. That torch's watchdog tracks a
    // Work is the only sign that the barrier has finished connecting.
    mark({oldest, 1}, kEntered);
  }
  // Time spent connecting is added to torch's timeout, and torch takes it back when the call ends.
  // Under TORCH_NCCL_BLOCKING_WAIT it tracks no calls, so nothing is added.
  const bool isConnecting = renews && !quirks.blocksInWait && launches_ > 0 && !torchsOldest &&
                            oldest &&
                            !read(oldest).value_or(Record{.marks = kEntered}).has(kEntered);
  const Millis now = steadyMillis();
  if (const Millis before = std::exchange(launchSeenAt_, isConnecting ? now : kNever);
      isConnecting && before != kNever) {
    backend_->extendForLaunch(now - before);
  }
  if (const std::string error = oldest && !hasFailed() ? backend_->asyncError() : "";
      !error.empty() && checkGpu()) {
    setError(oldest, error);
  }
  return true;
}

} // namespace watchdog
