// This half of Voter runs on the job's thread.
#include <algorithm>
#include <thread>

#include "core/deliver/hold.h"
#include "core/deliver/voter.h"

namespace watchdog {
namespace {

// A wait for the other ranks' votes is recorded as a barrier, so the usual rules find a rank that
// has crashed, stalls or waits in a call of its own. The waiting thread looks for verdicts itself.
class VoteLane final : public Lane {
 public:
  using Lane::Lane;
  void release() override {}
  void retire() override {}
  void standDown() override {}
};

// Without steps, the rank would wait in the next call on the default group.
Millis timeoutOfDefaultGroup(const Recorder& recorder) {
  Millis shortest = kNever;
  for (const auto& lane : recorder.lanes()) {
    if (!lane->closed && lane->info.world == kDefaultWorld && lane->info.label == "default") {
      shortest = std::min<Millis>(shortest, lane->torchTimeout);
    }
  }
  return shortest;
}

void pauseFor(const StepCalls::Pending& call, ThreadRecord& thread, const Voter::Caller& caller) {
  const Blocked blocked(thread, call.ticket, false);
  call.lane->refresh();
  if (call.lane->isPending(call.ticket)) {
    std::this_thread::sleep_for(std::chrono::microseconds(kFencePollMicros));
    caller.checkSignals();
  }
}

// Returns the verdict whose abort may spoil this rank's GPU, or has done so.
std::shared_ptr<Incident> abortUnderWay(const Recorder& recorder, const Quarantine& quarantine) {
  for (const auto& lane : quarantine.isExpected() ? recorder.lanes() : Lanes{}) {
    if (lane->needsAbort() && lane->hasFailed() && !lane->closed) {
      return lane->collectiveFailure();
    }
  }
  return nullptr;
}

} // namespace

std::shared_ptr<Incident> Voter::open(uint64_t round, Rank worldSize, const Caller& caller) {
  Recorder& recorder = *context_.recorder;
  const bool isSameWorld = voteLane_ && !voteLane_->closed && worldSize == worldSize_;
  const auto calls =
      std::make_shared<const StepCalls>(recorder, isSameWorld ? latestCalls_.get() : nullptr);
  for (auto call = calls->pending(); call && recorder.active; call = calls->pending()) {
    pauseFor(*call, recorder.thread(), caller);
  }
  const auto verdicts = calls->newVerdicts();
  if (const auto incident =
          verdicts.empty() ? abortUnderWay(recorder, context_.host.quarantine) : verdicts.front()) {
    beginRaise(recorder, *incident, caller.site);
    return incident;
  }
  worldSize_ = worldSize;
  if (!isSameWorld) {
    openVoteLane(round);
  }
  latestCalls_ = calls;
  heard_.clear();
  hasRenewedLane_ = false;
  std::unique_lock lock(mutex_);
  step_ = {calls, {.round = round}};
  echoForJob_.reset();
  const bool isDoomed = doom_.round == round;
  lock.unlock();
  if (isDoomed) {
    recorder.wakeMonitor();
  }
  return nullptr;
}

void Voter::close() {
  depart();
  std::unique_lock lock(mutex_);
  step_.calls.reset();
  const bool leavesCallsHeld = echoForJob_ && !echoForJob_->closed;
  lock.unlock();
  if (leavesCallsHeld) {
    context_.recorder->wakeMonitor();
  }
}

void Voter::openVoteLane(uint64_t slot) {
  Recorder& recorder = *context_.recorder;
  depart();
  if (voteLane_) {
    voteLane_->closed = true;
  }
  const Rank self = recorder.processState().rank;
  LaneInfo info{
      .group = std::string(kVoteGroup),
      .label = std::string(kVoteGroup),
      .globalRanks = worldSize_ > 1 ? RankSet::upTo(worldSize_).list() : std::vector{self},
      .self = self,
      .traits = {Trait::PairsByCount, Trait::CanReleaseWaiter},
      .base = slot - 1,
      .seq = std::make_shared<std::atomic<uint64_t>>(slot - 1)};
  recorder.identify(info);
  voteLane_ = std::make_shared<VoteLane>(std::move(info));
  recorder.add(voteLane_);
}

// A verdict that fails the lane ends the timing of its barrier, so the wait moves to a new lane.
void Voter::arrive(uint64_t slot, SiteId site) {
  if (voteLane_->hasFailed()) {
    hasRenewedLane_ = true;
    openVoteLane(slot);
  }
  if (barrierSlot_ == slot) {
    return;
  }
  // The ranks' records are compared, so a rank that was never ready records that barrier too.
  if (voteLane_->issued() + 2 == slot) {
    arrive(slot - 1, site);
  }
  depart();
  Recorder& recorder = *context_.recorder;
  voteLane_->torchTimeout = timeoutOfDefaultGroup(recorder);
  const Record record{
      .signature = {.op = Op::Barrier}, .site = site, .thread = recorder.thread().id};
  barrier_ = voteLane_->beginCollective(slot - 1, record);
  voteLane_->mark(barrier_, kEntered);
  barrierSlot_ = slot;
}

void Voter::depart() {
  if (std::exchange(barrierSlot_, 0) != 0) {
    voteLane_->finish(barrier_);
  }
}

std::shared_ptr<Incident> Voter::unheardVerdict() {
  for (const auto& incident : latestCalls_->newVerdicts()) {
    if (std::ranges::count(heard_, incident) == 0) {
      return heard_.emplace_back(incident);
    }
  }
  return nullptr;
}

// A rank that still has not voted after a second verdict on the votes is not going to.
Voter::Answer Voter::interruption(bool endsAtDoom, SiteId site) {
  if (const auto verdict = unheardVerdict()) {
    beginRaise(*context_.recorder, *verdict, site);
    const bool isSecond = hasRenewedLane_ && voteLane_->collectiveFailure() == verdict;
    return {.verdict = verdict, .isFinal = isSecond || verdict->world != kDefaultWorld};
  }
  const std::lock_guard lock(mutex_);
  return {endsAtDoom && doom_.round == step_.vote.round ? doom_ : Ruling{}};
}

Voter::Answer Voter::awaitCalls(const Caller& caller) {
  while (latestCalls_ && context_.recorder->active) {
    // A call that an abort has ended was failed before, so this order cannot miss the failure.
    const auto call = latestCalls_->pending();
    Answer answer = interruption(true, caller.site);
    if (!call || answer.verdict || answer.ruling.kind != Ruling::Kind::None) {
      return answer;
    }
    pauseFor(*call, context_.recorder->thread(), caller);
  }
  return {};
}

Voter::Answer Voter::cast(Vote vote, bool comparesCalls, const Caller& caller) {
  Recorder& recorder = *context_.recorder;
  const uint64_t round = vote.round;
  const bool hasLeft = vote.stance == Stance::Failed || vote.stance == Stance::Abandoned;
  const uint64_t slot = hasLeft ? round + 1 : round;
  std::unique_lock lock(mutex_);
  if (!step_.calls) {
    return {}; // The watchdog has been restarted, or the default group destroyed, inside the block.
  }
  const bool isReady = vote.stance == Stance::Ready;
  step_.vote = std::move(vote);
  step_.comparesCalls = comparesCalls;
  lock.unlock();
  if (isReady) {
    bell->set(1);
  } else {
    recorder.wakeMonitor();
  }
  for (lock.lock(); decided_.round != round && recorder.active; lock.lock()) {
    const Ruling::Kind seen = doom_.round == round ? doom_.kind : Ruling::Kind::None;
    lock.unlock();
    if (Answer answer = interruption(!hasLeft, caller.site);
        answer.verdict || answer.ruling.kind != Ruling::Kind::None) {
      return answer;
    }
    // Until the peers have been told of the doom, a wait for them would look like a deadlock.
    if (!hasLeft || seen != Ruling::Kind::None) {
      arrive(slot, caller.site);
    }
    const Blocked blocked(recorder.thread(), barrierSlot_ != 0 ? barrier_.first : Ticket{}, false);
    lock.lock();
    const bool hasNews = news_.wait_for(lock, std::chrono::milliseconds(kCheckBackendEvery), [&] {
      return decided_.round == round || (doom_.round == round && doom_.kind != seen);
    });
    lock.unlock();
    if (!hasNews) {
      caller.checkSignals();
    }
  }
  Answer answer{decided_.round == round ? decided_ : Ruling{}};
  lock.unlock();
  arrive(slot, caller.site); // The ruling may have come first, and a peer must not miss this rank.
  depart();
  return answer;
}

bool Voter::wasInterrupted() const {
  auto incidents = latestCalls_ ? latestCalls_->newVerdicts() : decltype(heard_){};
  const std::lock_guard lock(mutex_);
  incidents.push_back(echoForJob_);
  return std::ranges::any_of(incidents, [](const auto& each) { return each && each->raised; });
}

} // namespace watchdog
