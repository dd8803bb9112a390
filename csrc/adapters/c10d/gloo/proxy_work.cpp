#include "adapters/c10d/gloo/proxy_work.h"

#include <c10/util/ScopeExit.h>

#include "adapters/c10d/common/errors.h"
#include "adapters/portable/gloo_crash.h"

namespace watchdog {
namespace {

using c10::ivalue::Future;

// Returns the incident to raise although Gloo has completed the call, or null. Its result is good
// unless the ranks' calls differed, or the group had failed for all ranks before the call ended.
std::shared_ptr<Incident> failureDespiteSuccess(
    const Lane& lane, const Signature& call, bool hadEnded) {
  auto incident = lane.failureOf(call);
  const bool isGood = !incident || incident->verdict.survivable ||
                      (hadEnded && incident->verdict.report.cause != Cause::Mismatch);
  return isGood ? nullptr : incident;
}

// The job gets this future, which we can fail. Completing Gloo's own would abort the process.
struct Relay {
  c10::intrusive_ptr<Future> future;
  std::atomic<bool> claimed{false};

  void fail(const std::exception_ptr& error) {
    if (!claimed.exchange(true)) {
      future->setError(error);
    }
  }
};

} // namespace

ProxyWork::ProxyWork(std::shared_ptr<GlooLane> lane, WorkPtr inner, const Facts& facts)
    : ForwardingWork(std::move(inner)),
      lane_(std::move(lane)),
      facts_(facts),
      accountedFor_(facts.followed) {}

ProxyWork::~ProxyWork() {
  if (!accountedFor_.load(std::memory_order_relaxed)) [[unlikely]] {
    if (isTransfer(facts_.call.op)) {
      lane_->transfers.noteDropped(facts_.batch.first.index());
    }
    facts_.hasFuture ? follow() : lane_->mark(facts_.batch, kDone);
  }
  if (isTransfer(facts_.call.op) && lane_->isWedged()) {
    inner_.release();
  }
}

// The callback owns the proxy through a plain pointer, which std::function need not allocate for.
void ProxyWork::finishWithFuture(c10::intrusive_ptr<ProxyWork> proxy) {
  const auto future = proxy->inner_->getFuture();
  future->addCallback(
      [owned = proxy.release()](Future& done) {
        const auto self = c10::intrusive_ptr<ProxyWork>::reclaim(owned);
        self->lane_->finishAs(done, self->facts_.batch);
      },
      false);
}

void ProxyWork::follow() {
  if (facts_.hasFuture && !accountedFor_.load(std::memory_order_relaxed) &&
      !accountedFor_.exchange(true)) {
    inner_->getFuture()->addCallback(
        [lane = lane_, batch = facts_.batch](Future& done) { lane->finishAs(done, batch); }, false);
  }
}

void ProxyWork::settle() {
  if (!accountedFor_.load(std::memory_order_relaxed)) {
    accountedFor_.store(true, std::memory_order_relaxed);
    lane_->finish(facts_.batch);
  }
}

bool ProxyWork::waitForTransfer(std::chrono::milliseconds timeout) {
  const bool moved = timeout == kNoTimeout && lane_->keepsDeadline() && !lane_->closed;
  const auto sleeper = lane_->addSleeper(
      {facts_.call, [inner = inner_](const auto&) { inner->abort(); },
       moved ? kernelMillis() : kNever});
  const auto leave = c10::make_scope_exit([&] { lane_->removeSleeper(sleeper); });
  // This check comes after the waiter is registered, so a failure is either seen here or wakes it.
  if (const auto incident = lane_->failureOf(facts_.call)) {
    // The transfer may have succeeded before the group failed, and only wait() can tell. It returns
    // soon either way, because a Gloo timeout has closed the connection.
    const Verdict& verdict = incident->verdict;
    return verdict.survivable && !isDeparture(verdict.report.cause) &&
           inner_->wait(std::chrono::milliseconds(kLastTransferTime));
  }
  if (moved && !lane_->keepsDeadline()) {
    lane_->standDown(); // disable() ran meanwhile, so the postponed timeout must still be enforced.
  }
  const bool arrived = inner_->wait(moved ? std::chrono::milliseconds(kMovedTimeout) : timeout);
  if (arrived && facts_.call.peer == kNoRank) {
    lane_->transfers.countReceive(
        facts_.batch.first.index(), lane_->globalRank(inner_->sourceRank()));
  }
  return arrived;
}

std::exception_ptr ProxyWork::onError(std::chrono::milliseconds timeout, Millis waitedFrom) {
  const bool callerGaveUp =
      timeout != kNoTimeout && kernelMillis() - waitedFrom >= timeout.count() - 1;
  if (callerGaveUp && !lane_->failureOf(facts_.call)) {
    ++lane_->recorder->failedWaits;
    // After wait(timeout) runs out, a collective goes on, but a transfer closes its connections.
    isTransfer(facts_.call.op) ? settle() : follow();
    return std::current_exception();
  }
  auto error =
      lane_->explained(std::current_exception(), facts_.batch.first, facts_.call, facts_.site);
  settle();
  return error;
}

void ProxyWork::raiseIfSpoiled(bool completed, bool hadEnded) const {
  if (const auto incident = completed ? failureDespiteSuccess(*lane_, facts_.call, hadEnded)
                                      : lane_->failureOf(facts_.call)) {
    const auto error = raiseOf(*lane_, incident, facts_.site);
    if (facts_.call.op == Op::Send) {
      lane_->awaitClosing();
    }
    std::rethrow_exception(error);
  }
}

bool ProxyWork::wait(std::chrono::milliseconds timeout) {
  ThreadRecord& thread = lane_->recorder->thread();
  creditedThread(*lane_->recorder, thread);
  const bool timed = timeout != kNoTimeout;
  const Millis waitedFrom = timed ? kernelMillis() : 0;
  const Blocked blocked(thread, facts_.batch.first, timed);
  if (isTransfer(facts_.call.op) || (facts_.followed && lane_->isPending(facts_.batch.first))) {
    lane_->hold(facts_.batch);
  }
  bool completed = false;
  const bool hasFailed = lane_->hasFailed() && !isTransfer(facts_.call.op);
  if (hasFailed && lane_->isPending(facts_.batch.first)) {
    // A call queued after the group failed would never be woken.
    lane_->raiseIfFailed(facts_.call, facts_.site);
  }
  try {
    completed = isTransfer(facts_.call.op) ? waitForTransfer(timeout) : inner_->wait(timeout);
  } catch (const std::exception&) {
    std::rethrow_exception(onError(timeout, waitedFrom));
  }
  settle();
  if (lane_->hasFailed()) [[unlikely]] {
    raiseIfSpoiled(completed, hasFailed);
  }
  leaveRegistry();
  return completed;
}

void ProxyWork::blockCurrentStream() {
  follow();
  inner_->blockCurrentStream();
}

bool ProxyWork::isCompleted() {
  follow();
  const bool isDone = inner_->isCompleted();
  if (!isDone && isTransfer(facts_.call.op)) {
    lane_->recorder->vainPolls.fetch_add(1, std::memory_order_relaxed);
  }
  return isDone;
}

c10::intrusive_ptr<Future> ProxyWork::getFuture() {
  const auto inner = inner_->getFuture();
  std::unique_lock lock(mutex_);
  if (future_) {
    return future_;
  }
  follow();
  ++lane_->openFutures;
  lane_->mark({facts_.batch.first, 1}, kAwaited | kHolds);
  const auto relay = std::make_shared<Relay>(inner->createInstance(inner->elementType()));
  future_ = relay->future;
  lock.unlock(); // The code below may release the GIL, which must not happen under this lock.
  const auto fail = [relay, lane = lane_.get()](const std::shared_ptr<Incident>& incident) {
    relay->fail(raiseOf(*lane, incident, 0));
  };
  const auto sleeper =
      lane_->addSleeper({facts_.call, fail, kNever, relay->future.get(), facts_.batch.first});
  const auto pass = [relay, sleeper, fail, lane = lane_, ticket = facts_.batch.first,
                     call = facts_.call](Future& done) {
    ++lane->callbacks;
    const auto leave = c10::make_scope_exit([&] {
      --lane->callbacks;
      --lane->openFutures;
    });
    lane->removeSleeper(sleeper);
    if (done.hasError()) {
      relay->fail(lane->explained(done.exception_ptr(), ticket, call, 0));
    } else if (const auto incident = failureDespiteSuccess(*lane, call, false)) {
      fail(incident);
    } else if (!relay->claimed.exchange(true)) {
      relay->future->markCompleted(done.constValue(), done.storages());
    }
  };
  inner->addCallback(pass, !inner->devices().empty());
  if (const auto incident = lane_->failureOf(facts_.call); incident && !inner->completed()) {
    fail(incident);
  }
  return relay->future;
}

} // namespace watchdog
