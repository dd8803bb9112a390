// This half of Case gathers the facts for each step towards raising, and carries out its effects.
#include <algorithm>
#include <system_error>

#include "core/base/text.h"
#include "core/deliver/case.h"
#include "core/deliver/failed_lanes.h"
#include "core/deliver/output.h"

namespace watchdog {
namespace {

constexpr const char* kUntoldPeer =
    "aborting NCCL on this rank would hand garbage to a process that the watchdog cannot tell";
constexpr const char* kUnreachable =
    "aborting NCCL would let this rank run on garbage, because its main thread cannot be "
    "interrupted";

} // namespace

using phases::Effect;
using phases::Phase;

void Case::handle(phases::Event event, Millis now) {
  arePeersReady_ = arePeersReady_ || event == phases::Event::Released;
  phases::Step step = phases::step(state_, event, terms_, observe(now), now);
  state_ = step.state;
  for (const Effect effect : step.effects) {
    carryOut(effect);
  }
  if (state_.phase == Phase::Closed && event != phases::Event::WorldEnded) {
    incident->isSurvived = true;
    // A rank that has no part in the hang cannot tell whether the others recover from it.
    if ((isInScope_ || isSpared_) && !isDeparture(incident->verdict.report.cause)) {
      context_.recorder->hasHadVerdict = false;
    }
  }
}

bool Case::isBusy() const {
  return state_.phase == Phase::Preparing || state_.phase == Phase::Exiting ||
         (state_.phase == Phase::AwaitingSaves && !hasLoggedSave_) ||
         (state_.phase == Phase::Raising && !state_.isSignalled && !incident->raised);
}

phases::Facts Case::observe(Millis now) {
  // A collective may have been queued on the GPU after the verdict, before we held new ones back.
  if (!state_.isReleased() && !spoilsDevice_ && abortSpoilsDevice(lanes_)) {
    spoilsDevice_ = true;
    enterScope();
  }
  // The verdict let this rank go on, but it has now met the error in a call. If that ends the rank,
  // the others must learn which verdict did it.
  if (isSpared_ && incident->raised && (!context_.lastInScope || context_.lastInScope->closed)) {
    context_.lastInScope = incident;
  }
  phases::Facts facts{
      .isAnnounced = isDone(chores_.printed) && isDone(chores_.written),
      .isDumpedAndPosted = isDone(chores_.dumped) && isDone(chores_.posted),
      .areOtherWorldsTold = untold_.empty(),
      .areGuardsUp = isDone(chores_.guarded),
      .isRescuing = rescue_ && !rescue_->isDone,
      .saves = phases::Saves::Unknown,
      .isInScope = isInScope_,
      .isSpared = isSpared_,
      .aborts = needAbort(lanes_),
      .raisesOnlyInCalls = raisesOnlyInCalls_,
      .isBlockedOnFailedCall = raisesOnlyInCalls_ && isBlockedOnFailedCall(),
      .hasRaised = incident->raised,
      .isSignalDeferred = context_.armedError.isDeferred(incident),
      .mustExit = incident->exitReason != nullptr && concernsThisRank(),
      .hasMovedOn = hasMovedOn()};
  const bool isJudged = state_.phase == Phase::Raising || state_.phase == Phase::Handling;
  if (lastResort_ && isJudged) {
    exitReason_ = lastResort_->reasonToExit(
        now - state_.since, lanes_, context_.armedError.takenAt(incident),
        std::ranges::all_of(releases_, isDone));
    facts.isBeyondHelp = !exitReason_.empty();
  }
  if (phases::dependsOnSaves(state_, facts)) {
    // Without us, a mismatch or a deadlock would only hang, and a rank could finish even a slowly
    // written text file. Such a file therefore counts as a save here.
    const Cause cause = incident->verdict.report.cause;
    facts.saves = context_.saves->poll(cause == Cause::Mismatch || cause == Cause::Deadlock);
  }
  return facts;
}

// Returns whether a thread waits in a call that this verdict has failed. A wait with a timeout of
// its own does not count, because it ends by itself with the error that its caller asked for.
bool Case::isBlockedOnFailedCall() const {
  const auto blocks = [&](const auto& lane) {
    if (lane->has(Trait::Polled)) {
      return !lane->closed && lane->hasPendingCalls();
    }
    return std::ranges::any_of(context_.sampler.threads(), [&](const auto& thread) {
      const Ticket ticket{thread->blockedOn};
      const auto record = lane->info.number == ticket.lane() ? lane->read(ticket) : std::nullopt;
      return !thread->waitIsTimed && record && lane->failureOf(record->signature) == incident;
    });
  };
  return std::ranges::any_of(lanes_, blocks);
}

// Returns whether the job has made new calls since the error, and so has recovered. Calls on a
// failed group raise before they are counted, so any new call is on a healthy one.
bool Case::hasMovedOn() {
  if (!state_.isReleased() || (state_.phase == Phase::Raising && !incident->raised)) {
    callsAtError_.reset();
    return false;
  }
  const uint64_t calls = context_.recorder->callsMade();
  callsAtError_ = callsAtError_.value_or(calls);
  return calls != callsAtError_ && context_.sampler.processState().life != Life::Crashed &&
         !context_.host.quarantine.isOn() &&
         (!needAbort(lanes_) || std::ranges::all_of(releases_, isDone));
}

void Case::carryOut(Effect effect) {
  switch (effect) {
    case Effect::StopRescue:
      return stopRescue();
    case Effect::AskToPostpone:
      return askToPostpone();
    case Effect::Quarantine:
      return beginQuarantine();
    case Effect::SayReady:
      checkAbortIsSafe();
      context_.forCoordinators.emplace_back(
          incident->world, VerdictStep{StepKind::Ready, incident->verdict.id, reachesUntoldPeer_});
      return;
    case Effect::ReleaseBackends:
      reachesUntoldPeer_ = reachesUntoldPeer_ || !arePeersReady_;
      return releaseBackends();
    case Effect::EnterScope:
      enterScope();
      return failBlockedLanes();
    case Effect::Signal:
      return signal();
    case Effect::Force:
      return force();
    case Effect::RestartLastResort:
      return lastResort_ ? lastResort_->restart() : void();
    case Effect::Exit:
      exitWithReport(
          *incident, incident->exitReason != nullptr ? incident->exitReason.load() : exitReason_);
    case Effect::Close:
      return close();
  }
}

void Case::stopRescue() {
  const std::string late =
      cat("the on_hang callback did not finish within ", duration(terms_.rescueTime));
  if (!spoilsDevice_) {
    context_.announcer.log(late);
    return;
  }
  const std::string_view name = textsOf(incident->verdict.report.cause).errorClass;
  runBounded("watchdog-gil", kInterruptPatience, [&host = context_.host, rescue = rescue_, name] {
    if (rescue->ident != 0) {
      host.raiseIn(rescue->ident, name, &rescue->isDone);
    }
  });
  context_.announcer.log(
      cat(late,
          ". A copy from the GPU can block behind the stuck call, and would hold garbage once "
          "NCCL is aborted. So the callback is being stopped: do not use what it has saved"));
}

void Case::askToPostpone() {
  context_.forCoordinators.emplace_back(
      incident->world, VerdictStep{StepKind::Saving, incident->verdict.id});
  if (!std::exchange(hasLoggedSave_, true)) {
    context_.announcer.log(
        cat("the error waits for a save on rank ", context_.sampler.processState().rank,
            ", which is ", context_.saves->found()));
  }
}

// Saves are refused from now on only if this rank's tensors may hold garbage. Any other rank may
// finish its save, and is refused once it raises, so that it does not put a newer shard beside the
// older ones of the other ranks.
void Case::beginQuarantine() {
  if (spoilsDevice_ || hasMadeMismatchedCall(incident->verdict, lanes_)) {
    context_.host.quarantine.begin(*incident);
  }
}

void Case::exitWithoutAbort(const char* reason) {
  if (spoilsDevice_ && isInScope_) {
    incident->exitReason = reason;
    incident->mayAbort = false;
  }
}

void Case::checkAbortIsSafe() {
  Host& host = context_.host;
  // A thread that waits in one of our calls gets its error there.
  const auto needsSignal = [&](const auto& thread) {
    return thread->ident == host.mainThread() && thread->hasCalled && thread->blockedOn == 0;
  };
  reachesUntoldPeer_ =
      reachesUntoldPeer_ || (spoilsDevice_ && hasCallToUntoldPeer(context_.recorder->lanes()));
  if (reachesUntoldPeer_) {
    exitWithoutAbort(kUntoldPeer);
  } else if (incident->exitReason != nullptr) {
    exitWithoutAbort(incident->exitReason);
  } else if (
      !isDone(chores_.guarded) || (std::ranges::any_of(context_.sampler.threads(), needsSignal) &&
                                   !host.canSignalMainThread())) {
    exitWithoutAbort(kUnreachable);
  }
}

void Case::releaseBackends() {
  if (reachesUntoldPeer_) {
    exitWithoutAbort(kUntoldPeer);
  }
  incident->released = true;
  for (const auto& lane : lanes_) {
    if (incident->mayAbort || !lane->needsAbort()) {
      releaseLane(lane);
    }
  }
}

// Each group is aborted on its own thread, as one abort can wait for a kernel behind another's.
void Case::releaseLane(const std::shared_ptr<Lane>& lane) {
  releases_.push_back(startFlagged("watchdog-abort", [lane] { lane->release(); }));
}

void Case::signal() {
  Host& host = context_.host;
  const bool aborts = needAbort(lanes_);
  if (incident->exitReason != nullptr || host.isFinalizing() ||
      (aborts ? incident->raisedInMain : incident->raised)) {
    return;
  }
  context_.armedError.arm(incident, aborts);
  if (!deviceCallers_.empty()) {
    const std::string_view name = textsOf(incident->verdict.report.cause).errorClass;
    runBounded(
        "watchdog-gil", kInterruptPatience,
        [&host, idents = std::exchange(deviceCallers_, {}), name] {
          for (const uint64_t ident : idents) {
            host.raiseIn(ident, name, nullptr);
          }
        });
  }
  // A signal does not end init_process_group, and makes torch log a C++ trace if it is dialling.
  const auto isInInit = [&](const auto& thread) {
    return thread->ident == host.mainThread() && thread->regionsOf(WaitKind::Init) > 0;
  };
  if (std::ranges::any_of(context_.sampler.threads(), isInInit)) {
    host.signalMainThreadQuietly();
  } else {
    host.signalMainThread();
  }
}

void Case::force() {
  if (context_.host.isFinalizing()) {
    return;
  }
  signal();
  failBlockedLanes();
  const std::atomic<bool>* isOver = needAbort(lanes_) ? &incident->raisedInMain : &incident->raised;
  startDetached("watchdog-gil", [&host = context_.host, held = incident, isOver] {
    host.raiseIn(host.mainThread(), textsOf(held->verdict.report.cause).errorClass, isOver);
  });
}

void Case::close() {
  incident->released = true;
  incident->closed = true;
  context_.armedError.disarm(incident);
}

void Case::standDown() {
  if (!state_.isReleased()) {
    beginQuarantine();
    pollUntil(kGuardingTime, [&] { return isDone(chores_.guarded); });
    reachesUntoldPeer_ = reachesUntoldPeer_ || !arePeersReady_;
    try {
      checkAbortIsSafe();
      if (isInScope_ && needAbort(lanes_)) {
        signal();
      }
      releaseBackends();
    } catch (const std::system_error&) { // No thread can be started, so this one does the work.
      incident->released = true;
      for (const auto& lane : incident->mayAbort ? lanes_ : Lanes{}) {
        lane->release();
      }
    }
  }
  if (incident->exitReason != nullptr && isInScope_) {
    exitWithReport(*incident, incident->exitReason.load());
  }
}

} // namespace watchdog
