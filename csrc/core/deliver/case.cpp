// This half of Case handles a verdict's arrival, and case_steps.cpp makes the rank raise.
#include "core/deliver/case.h"

#include <algorithm>
#include <csignal>

#include "core/deliver/failed_lanes.h"
#include "core/deliver/trace_dump.h"
#include "core/wording/explain.h"

namespace watchdog {

Case::Case(Context& context, std::shared_ptr<Incident> given, Rank self, bool isNews, Millis now)
    : incident(std::move(given)),
      context_(context),
      reachesUntoldPeer_(incident->verdict.forbidsAbort) {
  const Verdict& verdict = incident->verdict;
  const Recorder::ProcessState& processState = context_.sampler.processState();
  const Lanes all = lanesThatCanFail();
  announce(self, isNews);
  if (processState.settings.raises) {
    const bool isLive = processState.life == Life::Running || processState.life == Life::Exiting;
    if (isLive) {
      takePart(self);
    }
    // A crashed rank still has its shard of the model. A verdict with no rank to print it repeats
    // an earlier one, for which on_hang has already run.
    const bool canSave =
        isLive || (processState.life == Life::Crashed && processState.gpuFault.empty());
    if (canSave && processState.settings.rescueTime > 0 && verdict.speaker != kNoRank &&
        !verdict.skipsRescue && isNews) {
      startRescue();
    }
    // A crashed rank raises no more, but must refuse saves, as a peer's abort can spoil tensors.
    const Lanes failed = isLive ? lanes_ : lanesFailedBy(verdict, all);
    spoilsDevice_ = spoilsDevice_ || abortSpoilsDevice(failed) || isPassedOver(self, failed);
    if (needAbort(failed) && (isLive || spoilsDevice_)) {
      context_.host.quarantine.expect(incident, failed);
      if (isPassedOver(self, failed)) {
        beginQuarantine();
      }
      chores_.guarded =
          startFlagged("watchdog-gil", [&host = context_.host] { host.prepareForAbort(); });
    }
  }
  terms_ = {
      .receivedAt = now,
      .releaseWithin = verdict.releaseWithin,
      .rescueTime = processState.settings.rescueTime,
      .saveTime = processState.settings.raises ? timeUntilTorchFails(verdict, lanes_, all) : 0};
  state_ = phases::State::initial(terms_);
}

// Returns whether the verdict gives this rank up as lost and aborts NCCL. The other ranks do not
// wait for such a rank, so its calls may have ended with garbage already.
bool Case::isPassedOver(Rank self, const Lanes& failed) const {
  return incident->verdict.report.isLost(self) && !incident->verdict.isRelayed && needAbort(failed);
}

// A failed GPU runs nothing more, so an abort of its NCCL groups could free or spoil nothing.
Lanes Case::lanesThatCanFail() const {
  Lanes lanes = context_.recorder->lanes();
  if (!context_.sampler.processState().gpuFault.empty()) {
    std::erase_if(lanes, [](const auto& lane) { return lane->has(Trait::OrderedByStream); });
  }
  return lanes;
}

void Case::announce(Rank self, bool isNews) {
  const Verdict& verdict = incident->verdict;
  const std::shared_ptr<const Report> report(incident, &verdict.report);
  Announcer& announcer = context_.announcer;
  incident->printsWhole = verdict.printers.contains(self);
  incident->shortForm = shortFormOf(*report, verdict.listsOwnRanks ? self : kNoRank);
  if (verdict.speaker == self && !verdict.isRelayed) {
    chores_.written = announcer.write(report);
  }
  if (verdict.speaker == self && isNews) {
    incident->shared->isPrinted = true;
    chores_.printed = announcer.print(report);
  }
  if (verdict.poster == self && verdict.age == 0) {
    chores_.posted = announcer.post(
        context_.sampler.processState().settings, Event::Verdict, report->message, report);
  }
  if (verdict.logger == self && verdict.age == 0) {
    announcer.log(Event::Verdict, report->message, report);
  }
}

void Case::takePart(Rank self) {
  const Verdict& verdict = incident->verdict;
  const Settings& settings = context_.sampler.processState().settings;
  if (incident->world == kDefaultWorld ? !verdict.breaksNothing() : !verdict.survivable) {
    context_.recorder->hasHadVerdict = true;
  }
  tracedWait_ = verdict.crossingRank == self ? verdict.crossingWait : 0;
  isInScope_ = verdict.scope.contains(self);
  isSpared_ = verdict.spared.contains(self);
  if (isInScope_ && verdict.survivable && onlyHasUnawaitedCalls()) {
    isInScope_ = false;
    isSpared_ = true;
  }
  if (settings.exits) {
    incident->exitReason = "this rank runs with action=\"exit\"";
  }
  failLanes(self);
  if (isInScope_) {
    enterScope();
  }
  if (concernsThisRank()) {
    passOn(lanes_);
  }
  if (verdict.forestallsDump) {
    startDump();
  }
}

void Case::failLanes(Rank self) {
  const Verdict& verdict = incident->verdict;
  const Sampler& sampler = context_.sampler;
  const Lanes all = lanesThatCanFail();
  lanes_ = lanesFailedBy(verdict, all);
  spoilsDevice_ = abortSpoilsDevice(lanes_) || isPassedOver(self, lanes_);
  // A rank whose tensors may be spoiled must raise, even if the coordinator did not name it.
  isInScope_ = isInScope_ || spoilsDevice_ || hasMadeMismatchedCall(verdict, lanes_);
  if (spoilsDevice_) {
    context_.recorder->devicesPaused = true;
  }
  for (const Wait& wait : sampler.waits()) {
    for (const auto& thread : sampler.threads()) {
      if (spoilsDevice_ && wait.isCall() && wait.hold == Hold::Likely && thread->alive &&
          thread->id == wait.call.thread && thread->ident != context_.host.mainThread()) {
        deviceCallers_.insert(thread->ident);
      }
    }
  }
  const Wait* traced = isInScope_ && !verdict.survivable ? sampler.wait(tracedWait_) : nullptr;
  for (const auto& lane : all) {
    if (traced != nullptr && lane->info.id == traced->lane && lane->canFail() &&
        !lane->hasFailed() && std::ranges::count(lanes_, lane) == 0) {
      lanes_.push_back(lane);
    }
  }
  for (const auto& lane : lanes_) {
    lane->fail(incident);
  }
}

// Fails any Gloo group in which the main thread has blocked since the verdict, as no signal can
// interrupt it there. An NCCL group is left alone, because its members expect no abort.
void Case::failBlockedLanes() {
  for (const auto& thread : context_.sampler.threads()) {
    const Ticket ticket{thread->blockedOn};
    for (const auto& lane : context_.recorder->lanes()) {
      if (ticket.lane() == lane->info.number && thread->ident == context_.host.mainThread() &&
          lane->canFail() && !lane->hasFailed() && !lane->needsAbort()) {
        lane->fail(incident);
        passOn({lane});
        releaseLane(lane);
      }
    }
  }
}

void Case::passOn(Lanes failed) {
  std::erase_if(failed, [&](const auto& lane) { return lane->info.world == incident->world; });
  for (const auto& lane : failed) {
    untold_.insert(lane->info.id);
  }
  context_.news.push_back(
      {incident, std::move(failed), isInScope_ && !raisesOnlyInCalls_ ? tracedWait_ : 0});
}

void Case::noteRelayed(const Verdict& relayed) {
  for (const LaneId lane : relayed.lanes) {
    if (untold_.erase(lane) > 0 && relayed.forbidsAbort) {
      forbidAbort();
    }
  }
}

// Returns whether no thread waits for any of this rank's failed calls. Gloo would keep their error
// in the Work and let the job go on, so we must not raise either.
bool Case::onlyHasUnawaitedCalls() const {
  const Lanes lanes = context_.recorder->lanes();
  bool hasCalls = false;
  for (const Wait& wait : context_.sampler.waits()) {
    const auto endsTheJob = [&](const auto& lane) {
      return lane->info.id == wait.lane && !lane->has(Trait::DeadlineCanBeCaught);
    };
    if (std::ranges::count(incident->verdict.lanes, wait.lane) > 0) {
      if (wait.hold != Hold::None || std::ranges::any_of(lanes, endsTheJob)) {
        return false;
      }
      hasCalls = true;
    }
  }
  return hasCalls;
}

void Case::enterScope() {
  Sampler& sampler = context_.sampler;
  isInScope_ = true;
  context_.lastInScope = incident;
  context_.recorder->setIncidentInScope(incident);
  const auto isSetUp = [](const Wait& wait) {
    return wait.kind == WaitKind::Init || wait.kind == WaitKind::NewGroup;
  };
  raisesOnlyInCalls_ = incident->verdict.survivable && !isSpared_ && !needAbort(lanes_) &&
                       std::ranges::none_of(sampler.waits(), isSetUp);
  lastResort_.emplace(context_.recorder, sampler, context_.host, incident);
  // Calls on other groups stay watched. This verdict has dealt with the rank's other waits, such as
  // for a DataLoader, so they are reported no more.
  for (const Wait& wait : sampler.waits()) {
    if (!wait.isCall() && (wait.kind != WaitKind::Section || wait.isOverdue())) {
      sampler.mute(wait.id);
    }
  }
}

// As at torch's timeout, every rank dumps Flight Recorder, because its tools compare all dumps.
void Case::startDump() {
  Lanes lanes = lanes_;
  std::ranges::copy(context_.recorder->lanes(), std::back_inserter(lanes));
  const auto lane = std::ranges::find_if(
      lanes, [](const auto& each) { return each->has(Trait::DumpsAtTimeout) && !each->closed; });
  if (lane != lanes.end()) {
    chores_.dumped = startTraceDump(*lane, context_.sampler.processState().life == Life::Running);
  }
}

void Case::startRescue() {
  const auto rescue = rescue_ = std::make_shared<Rescue>();
  startDetached(
      "watchdog-rescue",
      [rescue, &host = context_.host, recorder = context_.recorder, held = incident] {
        // We unblock signals, because processes that on_hang starts would inherit them blocked.
        sigset_t none;
        sigemptyset(&none);
        pthread_sigmask(SIG_SETMASK, &none, nullptr);
        recorder->thread().isRescuing = true;
        rescue->ident = recorder->thread().ident;
        host.rescue(toJson(held->verdict.report));
        rescue->isDone = true;
      });
}

} // namespace watchdog
