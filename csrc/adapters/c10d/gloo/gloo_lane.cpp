// This file has the methods of GlooLane that run on the job's own threads.
#include "adapters/c10d/gloo/gloo_lane.h"

#include "adapters/c10d/common/errors.h"
#include "adapters/c10d/gloo/proxy_work.h"
#include "core/base/text.h"
#include "core/deliver/hold.h"
#include "core/host/host.h"

namespace watchdog {

namespace gloo = torch_private::gloo;

std::shared_ptr<GlooLane> GlooLane::make(Origin origin, c10d::ProcessGroupGloo& backend) {
  origin.info.base = gloo::collectiveCount(backend);
  const bool isOlderThanUs = origin.mayHaveMissedTransfers || origin.recorder->processState().late;
  auto lane = std::make_shared<GlooLane>(std::move(origin), backend);
  if (isOlderThanUs) { // The group's timeout may have changed since it connected.
    lane->transferTimeout = lane->observer_.connectionTimeout().value_or(lane->torchTimeout);
  }
  // A call from before enable() may have callbacks of the job's. Its future counts as open until
  // the callback that we add here has run, which is after those.
  for (const auto& work : unfinishedWorks(backend)) {
    ++lane->openFutures;
    work->getFuture()->addCallback([lane](c10::ivalue::Future&) { --lane->openFutures; }, false);
  }
  return lane;
}

GlooLane::GlooLane(Origin origin, c10d::ProcessGroupGloo& backend)
    : BackendLane(std::move(origin)), backend_(backend), observer_(backend) {
  // Transfers keep the timeout under which the connections were made, whatever is set later.
  transferTimeout = torchTimeout = gloo::timeout(backend).count();
  workerThreads = static_cast<int>(gloo::threads(backend).size());
  // callCount includes sends and receives, so a difference means that some were made unseen.
  if (gloo::callCount(backend) != gloo::collectiveCount(backend)) {
    transfers.loseCount();
  }
}

// Torch's own errors, such as for a dtype that Gloo lacks, have nothing to do with the peers.
bool GlooLane::mayBeAPeersFault(const std::exception_ptr& error) const {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& raised) {
    return contains(typeid(raised).name(), "gloo");
  } catch (...) {
    return false;
  }
}

[[gnu::always_inline]] inline WorkPtr GlooLane::enter(Invocation& call, Batch batch) {
  try {
    return call.proceed();
  } catch (const c10::Error&) {
    withdraw(batch);
    throw;
  } catch (const std::exception&) {
    // A send or a receive fails right here if its peer's connection is closed.
    const Signature& signature = call.request.signature;
    const auto error = isTransfer(signature.op)
                           ? explained(std::current_exception(), batch.first, signature, call.site)
                           : std::current_exception();
    withdraw(batch);
    std::rethrow_exception(error);
  }
}

// Returns the incident that explains why a monitored_barrier failed, or null to leave torch's error
// as it is. `earlier` is the incident that this rank had before the barrier.
std::shared_ptr<Incident> GlooLane::causeOfFailedBarrier(
    Ticket ticket, const Signature& call, const std::string& error, const Incident* earlier) {
  if (const auto incident = collectiveFailure()) {
    return isDeparture(incident->verdict.report.cause) ? nullptr : incident;
  }
  // The first failed barrier closes rank 0's connections, so later ones fail only for that reason.
  if (!contains(error, "monitoredBarrier") || hasFailedBarrier_.exchange(true)) {
    return nullptr;
  }
  if (auto latest = recorder->incidentInScope();
      latest.get() != earlier && latest && latest->verdict.breaksNothing()) {
    return latest; // Another member's error has already been diagnosed.
  }
  const GilReleased released;
  return awaitCause(*recorder, *this, ticket, call, "timed out: " + error);
}

// A monitored_barrier blocks inside the operator and returns no Work. Its caller has asked for
// torch's error, so our error includes that text.
void GlooLane::runMonitoredBarrier(Invocation& call, Batch batch) {
  mark(batch, kEntered);
  const Blocked blocked(*call.thread, batch.first, true);
  const auto earlier = recorder->incidentInScope();
  try {
    call.proceed();
  } catch (const std::exception&) {
    ++recorder->failedWaits;
    const std::string error = textOf(std::current_exception());
    const auto incident =
        causeOfFailedBarrier(batch.first, call.request.signature, error, earlier.get());
    finish(batch);
    if (incident) {
      std::rethrow_exception(raiseOf(*this, incident, call.site, error));
    }
    throw;
  }
  finish(batch);
}

// Returns whether we time this call as a whole, which we do if enable() was given a timeout. This
// is asked only when we cannot see Gloo's single messages, so otherwise Gloo keeps its own timeout.
bool GlooLane::timesWholeCall(const Request& request) {
  const bool isGiven = recorder->givenTimeout(*this) != kNever;
  if (isGiven) {
    timesWholeCallsUpTo_ = ring.newest() + std::max<uint64_t>(request.parts.size(), 1);
  }
  return isGiven;
}

std::optional<Millis> GlooLane::messageAge() const {
  if (const auto age = observer_.messageAge()) {
    return age;
  }
  // A job can lose access to /proc, as by changing its user. The calls in flight must still time
  // out, so they are then timed as a whole.
  if (seesMessages_ && !canSeeSleeps()) {
    seesMessages_ = false;
    timesWholeCallsUpTo_ = ring.newest() + 1; // Another call may be about to be recorded.
  }
  const uint64_t oldest = seesMessages_ ? 0 : oldestMovedCall(0);
  return oldest != 0 && oldest <= timesWholeCallsUpTo_ ? std::optional(kNever) : std::nullopt;
}

WorkPtr GlooLane::run(Invocation& call) {
  const Signature& signature = call.request.signature;
  // Calls in flight keep the timeout under which they were made.
  if (const Millis timeout = gloo::timeout(backend_).count();
      timeout != torchTimeout.load(std::memory_order_relaxed) &&
      (timeout > torchTimeout || !hasPendingCalls())) {
    torchTimeout = timeout;
  }
  const bool keeps = keepsDeadline();
  if (!catchesCrashes_.load(std::memory_order_relaxed) && mayRaise()) [[unlikely]] {
    if (!has(Trait::OwnerKeepsDeadline) && !hasMovedDeadlines_.exchange(true)) {
      armDeadMansSwitch();
    }
    catchesCrashes_ = true;
    catchGlooCrashes(recorder);
  }
  const bool moved =
      keeps && !signature.timed &&
      (seesMessages_.load(std::memory_order_relaxed) || timesWholeCall(call.request)) &&
      call.setTimeout(kMovedTimeout);
  const uint64_t seqBefore = gloo::callCount(backend_);
  // Gloo's reduce_scatter is one all_reduce for each tensor, and its other ops flatten theirs.
  const bool isComposed = signature.op == Op::ReduceScatter;
  const Batch batch =
      begin(call.request, credit(call), gloo::collectiveCount(backend_), isComposed);
  if (signature.op == Op::MonitoredBarrier) {
    runMonitoredBarrier(call, batch);
    return nullptr;
  }
  WorkPtr inner = enter(call, batch);
  mark(batch, call.request.async || isTransfer(signature.op) ? kEntered | kAsync : kEntered);
  if (moved && !keepsDeadline()) [[unlikely]] {
    standDown(); // disable() ran meanwhile, so the postponed timeout must still be enforced.
  }
  const bool hasFuture = !isTransfer(signature.op) && !isComposed;
  // Only an async call needs a callback to note its end. For a blocking one, wait() does that.
  const bool followed = call.request.async && !isTransfer(signature.op);
  if (followed && !hasFuture) {
    finishWithInnerWorks(seqBefore, batch);
  }
  auto proxy = c10::make_intrusive<ProxyWork>(
      self(), std::move(inner),
      ProxyWork::Facts{batch, signature, call.site, followed, hasFuture, moved});
  if (followed && hasFuture) {
    ProxyWork::finishWithFuture(proxy);
  }
  return proxy;
}

void GlooLane::finishAs(const c10::ivalue::Future& done, Batch batch) {
  if (done.hasError()) {
    ++recorder->failedWaits;
  }
  finish(batch);
}

// The Work of Gloo's reduce_scatter never reports its end, so we watch its inner all_reduces.
void GlooLane::finishWithInnerWorks(uint64_t seqBefore, Batch batch) {
  // Each callback holds this pointer, and the last one to drop it marks the call as finished.
  const std::shared_ptr<void> shares(
      nullptr, [lane = shared_from_this(), batch](void*) { lane->finish(batch); });
  for (const auto& work : unfinishedWorks(backend_, seqBefore)) {
    work->getFuture()->addCallback([shares](c10::ivalue::Future&) {}, false);
  }
}

Ticket GlooLane::callAwaitedAt(uintptr_t address) {
  const std::lock_guard lock(sleepersMutex_);
  for (const Sleeper& sleeper : sleepers_) {
    if (address - reinterpret_cast<uintptr_t>(sleeper.future) < sizeof(c10::ivalue::Future)) {
      return sleeper.ticket;
    }
  }
  return {};
}

GlooLane::Sleepers::iterator GlooLane::addSleeper(Sleeper sleeper) {
  const std::lock_guard lock(sleepersMutex_);
  return sleepers_.insert(sleepers_.end(), std::move(sleeper));
}

void GlooLane::removeSleeper(Sleepers::iterator sleeper) {
  // This is freed outside the lock, because freeing a tensor may wait for the GIL.
  Sleepers removed;
  const std::lock_guard lock(sleepersMutex_);
  removed.splice(removed.end(), sleepers_, sleeper);
}

} // namespace watchdog
