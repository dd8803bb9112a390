#include "core/deliver/delivery.h"

#include <algorithm>
#include <system_error>

#include "core/base/detached.h"
#include "core/base/fault.h"

namespace watchdog {

Delivery::Delivery(const std::shared_ptr<Recorder>& recorder, Sampler& sampler, Host& host)
    : announcer(host),
      context_{recorder,  sampler,    host,
               announcer, armedError, std::make_shared<SaveWatch>(recorder, host)} {}

Case* Delivery::find(uint64_t verdict) {
  const auto found = std::ranges::find_if(
      cases_, [&](const Case& each) { return each.incident->verdict.id == verdict; });
  return found != cases_.end() ? &*found : nullptr;
}

// Returns our state for the same hang if another coordinator has already reported it, or null.
const Case* Delivery::siblingOf(const Verdict& verdict, WorldId world) const {
  const auto found = std::ranges::find_if(cases_, [&](const Case& each) {
    return each.incident->world != world &&
           each.incident->verdict.report.incident == verdict.report.incident &&
           each.raisesOrRescues();
  });
  return found != cases_.end() ? &*found : nullptr;
}

void Delivery::onVerdict(Verdict verdict, Rank self, Millis now, WorldId world) {
  if (!seen_.insert(verdict.id).second) {
    // A verdict comes again after a reconnect, which may have lost our "ready", so we resend it.
    const Case* known = find(verdict.id);
    if (known == nullptr || known->phase() >= phases::Phase::Ready) {
      const bool forbidsAbort = known != nullptr && known->forbidsAbort();
      context_.forCoordinators.emplace_back(
          world, VerdictStep{StepKind::Ready, verdict.id, forbidsAbort});
    }
    return;
  }
  const Case* sibling = siblingOf(verdict, world);
  // Aborting one more NCCL group spoils tensors, so the job gets a new error even if it had one.
  const auto isNewlyAborted = [&](const auto& lane) {
    return lane->needsAbort() && !lane->hasFailed() &&
           std::ranges::count(verdict.lanes, lane->info.id) > 0;
  };
  const bool raisesAfresh =
      sibling == nullptr || (sibling->incident->raised &&
                             std::ranges::any_of(context_.recorder->lanes(), isNewlyAborted));
  const auto incident = std::make_shared<Incident>(
      std::move(verdict), world, raisesAfresh ? nullptr : sibling->incident.get());
  Case& current = cases_.emplace_back(context_, incident, self, sibling == nullptr, now);
  for (const Case& other : cases_) {
    if (other.incident->released) {
      current.noteRelayed(other.incident->verdict);
    }
  }
  if (current.concernsThisRank()) {
    const std::lock_guard lock(mutex_);
    latest_ = incident;
  }
}

void Delivery::handle(Case* current, phases::Event event, Millis now) {
  if (current == nullptr) {
    return;
  }
  const bool wasReleased = current->incident->released;
  current->handle(event, now);
  if (!wasReleased && current->incident->released) {
    for (Case& other : cases_) {
      other.noteRelayed(current->incident->verdict);
    }
  }
}

void Delivery::tidy() {
  std::erase_if(cases_, [](const Case& each) { return each.phase() == phases::Phase::Closed; });
  context_.recorder->devicesPaused = std::ranges::any_of(cases_, &Case::pausesDevices);
}

void Delivery::onStep(const VerdictStep& step, Millis now) {
  Case* current = find(step.verdict);
  if (step.kind == StepKind::Postpone) {
    handle(current, phases::Event::Postponed, now);
  } else if (step.kind == StepKind::Enforce) {
    handle(current, phases::Event::Enforced, now);
  } else if (step.kind == StepKind::Release) {
    if (current != nullptr && step.forbidsAbort) {
      current->forbidAbort();
    }
    handle(current, phases::Event::Released, now);
    tidy();
    if (!step.forbidsAbort) {
      // A step being skipped may wait for a rank that will never enter it, so we abort its calls.
      voter.stop();
    }
  }
}

// A skip has dealt with every verdict so far, so none of them may interrupt the next step.
void Delivery::onRuling(Ruling ruling, Millis now) {
  if (voter.onRuling(std::move(ruling)) == Ruling::Kind::Skip) {
    forgetWorld(kDefaultWorld, now);
    context_.recorder->hasHadVerdict = false;
    context_.recorder->faultNotedAt = -kNever;
  }
}

std::vector<std::pair<WorldId, Message>> Delivery::tick(Millis now) {
  // The monitor reads its sockets between ticks, so it has handled all that came by the last tick.
  const Millis readUpTo = std::exchange(lastTickAt_, steadyMillis());
  // A rank that was frozen and missed an NCCL abort has not caught up until it refuses saves.
  const auto isUnguarded = [&](const Case& each) {
    return each.phase() == phases::Phase::Preparing && each.pausesDevices() &&
           context_.host.quarantine.isOn();
  };
  if (std::ranges::none_of(cases_, isUnguarded)) {
    context_.recorder->caughtUpAt = readUpTo;
  }
  voter.tick();
  for (Case& current : cases_) {
    // A rank that the verdict lets go on must still leave a step that all ranks are to skip.
    handle(&current, voter.mustLeave() ? phases::Event::Enforced : phases::Event::Tick, now);
  }
  tidy();
  // After a hang and destroy_process_group(), the job counts as recovered once it calls again.
  if (const auto incident = latest(); incident && incident->closed && !incident->isSurvived) {
    incident->isSurvived = context_.recorder->callsMade() > callsAtWorldEnd_;
  }
  return std::exchange(context_.forCoordinators, {});
}

bool Delivery::isBusy() const {
  return voter.isBusy() || std::ranges::any_of(cases_, &Case::isBusy);
}

bool Delivery::isSpeaking() const {
  return announcer.isAtWork() || std::ranges::any_of(cases_, [](const Case& each) {
           return each.phase() < phases::Phase::Ready;
         });
}

bool Delivery::awaitsRelease() const {
  return std::ranges::any_of(cases_, [](const Case& each) { return !each.incident->released; });
}

bool Delivery::isAtWorkIn(WorldId world) const {
  return std::ranges::any_of(cases_, [&](const Case& each) {
    return each.incident->world == world && !each.incident->released;
  });
}

// A rank that seemed to recover may yet exit with our error, after calls in a `finally` block.
uint64_t Delivery::lastInScope(WorldId world) const {
  const auto& incident = context_.lastInScope;
  if (!incident || (incident->isSurvived &&
                    !incident->verdict.report.isErrorOf(context_.sampler.processState().crash))) {
    return 0;
  }
  return incident->world == world ? incident->verdict.id : incident->verdict.report.incident;
}

void Delivery::forgetWorld(WorldId world, Millis now) {
  for (Case& current : cases_) {
    if (current.incident->world == world) {
      handle(&current, phases::Event::WorldEnded, now);
      callsAtWorldEnd_ = context_.recorder->callsMade();
    }
  }
  tidy();
  // The verdict is kept while peers in other communicators must still hear why this process ends.
  const auto isInDefaultWorld = [](const auto& lane) { return lane->info.world == kDefaultWorld; };
  if (world == kDefaultWorld && context_.lastInScope && context_.lastInScope->world == world &&
      std::ranges::all_of(context_.recorder->lanes(), isInDefaultWorld)) {
    context_.lastInScope.reset();
  }
}

void Delivery::standDown() {
  for (Case& current : cases_) {
    current.standDown();
  }
  if (context_.host.isFinalizing()) {
    return;
  }
  for (const auto& lane : context_.recorder->lanes()) {
    // Once the watchdog has failed, no hook will clean up a failed group, so we do that now.
    const auto leave = [lane] {
      hasFaulted() && lane->hasFailed() ? lane->retire() : lane->standDown();
    };
    try {
      // We wait, so that torch has its deadlines back by the time that disable() returns.
      runBounded("watchdog-timer", lane->hasPendingCalls() ? 0 : kStandDownTime, leave);
    } catch (const std::system_error&) {
      leave(); // No thread can be started, and this one has nothing else left to do.
    }
  }
}

std::shared_ptr<Incident> Delivery::latest() const {
  const std::lock_guard lock(mutex_);
  return latest_;
}

} // namespace watchdog
