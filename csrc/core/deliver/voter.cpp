// This half of Voter runs on the monitor's thread.
#include "core/deliver/voter.h"

#include <algorithm>

#include "core/deliver/failed_lanes.h"
#include "core/wording/skips.h"

namespace watchdog {
namespace {

// If a connection closes in the middle of a message, Gloo's worker sleeps for ever and its backend
// is leaked. The calls in flight therefore get a moment to end, or to come to a standstill.
void awaitQuiet(const Lanes& lanes) {
  const auto isQuiet = [](const auto& lane) {
    return !lane->hasPendingCalls() || lane->traffic().quietFor >= kCheckBackendEvery;
  };
  for (const Millis until = steadyMillis() + kDrainingTime;
       !std::ranges::all_of(lanes, isQuiet) && steadyMillis() < until;) {
    sleepFor(kCheckBackendEvery / 2);
  }
}

} // namespace

void Voter::tick() {
  std::unique_lock lock(mutex_);
  const bool isOpen = step_.calls && step_.vote.round != decided_.round;
  if (!isOpen && !echo_) {
    return;
  }
  Step step = isOpen ? step_ : Step{};
  const Ruling doom = isOpen && doom_.round == step.vote.round ? doom_ : Ruling{};
  lock.unlock();
  if (doom.kind != Ruling::Kind::None) {
    halt(*step.calls, doom);
  } else if (echo_) {
    finish({}); // An exception has left the doomed step, and no ruling will free its calls.
  }
  if (isOpen) {
    send(std::move(step), doom);
  }
}

// A verdict is a cause whatever the job's thread has said. This vote precedes the rank's word that
// it is ready for that verdict, and no round ends until the coordinator has that word from all.
void Voter::send(Step step, const Ruling& doom) {
  Vote& vote = step.vote;
  const bool isDoomed = doom.kind != Ruling::Kind::None;
  const auto verdicts = step.calls->newVerdicts();
  if (isDoomed) {
    vote.cause = doom.cause;
  } else if (!verdicts.empty() && !isDeparture(verdicts.front()->verdict.report.cause)) {
    vote.cause = causeOfVerdict(verdicts.front()->verdict.report);
  }
  vote.hasStopped = hasStopped_;
  const bool hasCause = vote.cause.isSet();
  const std::tuple gist(vote.round, vote.stance, hasCause, vote.hasStopped);
  if ((vote.stance == Stance::Working && !hasCause) || std::exchange(sent_, gist) == gist) {
    return;
  }
  if (step.comparesCalls || isDoomed) {
    std::ranges::copy(step.calls->fingerprints(isDoomed), std::back_inserter(vote.fingerprints));
  }
  context_.forCoordinators.emplace_back(kDefaultWorld, std::move(vote));
}

// This is repeated at every tick, because the job's thread may yet make another call.
void Voter::halt(const StepCalls& calls, const Ruling& doom) {
  if (!echo_) {
    echo_ = std::make_shared<Incident>(Verdict{.report = *doom.cause});
    context_.sampler.catchUpWithDevices();
    const std::lock_guard lock(mutex_);
    echoForJob_ = echo_;
  }
  fail(calls.inFlight());
  if (!isQuiet_ && !failed_.empty()) {
    isQuiet_ = startFlagged("watchdog-look", [lanes = failed_] { awaitQuiet(lanes); });
  }
  // A peer's abort can free this rank with garbage, but a save under way must end first.
  const bool aborts = needAbort(failed_);
  hasStopped_ = hasStopped_ ||
                (isDone(isQuiet_) && (!aborts || context_.saves->poll() == phases::Saves::None));
  if (!aborts) {
    echo_->released = true; // Gloo's workers would otherwise wait in the callbacks of their calls.
  }
  if (hasStopped_) {
    context_.host.quarantine.begin(*echo_);
  }
  if (doom.kind == Ruling::Kind::Stop || isStopping_) {
    stop();
  }
}

void Voter::fail(std::vector<LaneId> ids) {
  Lanes lanes = lanesFailedBy({.lanes = std::move(ids)}, context_.recorder->lanes());
  std::erase_if(lanes, [&](const auto& lane) {
    return !StepCalls::canRepair(*lane) || std::ranges::count(failed_, lane) > 0;
  });
  for (const auto& lane : lanes) {
    lane->fail(echo_);
    failed_.push_back(lane);
  }
  // Once the rank has left the block, an idle GPU can get no garbage, so its saves may go on.
  if (isStopping_ && !mustLeave() ? abortSpoilsDevice(lanes) : needAbort(lanes)) {
    context_.host.quarantine.expect(echo_, lanes);
  }
}

void Voter::stop() {
  if (!echo_) {
    return;
  }
  context_.host.quarantine.begin(*echo_);
  echo_->released = isStopping_ = true;
  for (; released_ < failed_.size(); ++released_) {
    startDetached("watchdog-abort", [lane = failed_[released_]] { lane->release(); });
  }
}

// A group whose members have made different calls would pair this step's with the next one's.
void Voter::finish(const Ruling& ruling) {
  if (echo_ && ruling.kind == Ruling::Kind::Skip) {
    std::vector<LaneId> ids = ruling.unequal;
    for (const auto& lane : context_.recorder->lanes()) {
      if (lane->hasFailed() && StepCalls::canRepair(*lane)) {
        ids.push_back(lane->info.id);
      }
    }
    fail(std::move(ids));
  }
  stop();
  if (echo_) {
    std::exchange(echo_, nullptr)->closed = true;
  }
  failed_.clear();
  released_ = 0;
  isQuiet_.reset();
  hasStopped_ = isStopping_ = false;
}

Ruling::Kind Voter::onRuling(Ruling ruling) {
  const Ruling::Kind kind = ruling.kind;
  std::unique_lock lock(mutex_);
  const bool endsRound = ruling.endsRound();
  if (ruling.round <= decided_.round || (endsRound && ruling.round != step_.vote.round)) {
    return Ruling::Kind::None;
  }
  if (endsRound) {
    lock.unlock();
    finish(ruling);
    lock.lock();
  }
  (endsRound ? decided_ : doom_) = std::move(ruling);
  lock.unlock();
  // The calls must have failed before this rank next reports, or they would look like a deadlock.
  if (!endsRound) {
    tick();
  }
  news_.notify_all();
  return kind;
}

void Voter::onWelcome() {
  sent_ = {};
  const std::lock_guard lock(mutex_);
  if (decided_.endsRound()) {
    context_.forCoordinators.emplace_back(kDefaultWorld, decided_);
  }
}

void Voter::forgetWorld() {
  finish({});
  sent_ = {};
  const std::lock_guard lock(mutex_);
  step_ = {};
  doom_ = decided_ = {};
}

bool Voter::awaitsCommit() const {
  const std::lock_guard lock(mutex_);
  return step_.calls && step_.vote.stance == Stance::Ready && step_.vote.round != decided_.round;
}

bool Voter::mustLeave() const {
  const std::lock_guard lock(mutex_);
  return echo_ && step_.calls && step_.vote.stance == Stance::Working;
}

} // namespace watchdog
