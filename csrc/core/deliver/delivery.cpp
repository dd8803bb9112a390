#include "core/deliver/delivery.h"

#include <algorithm>
#include <functional>
#include <system_error>

#include "core/base/detached.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/deliver/trace_dump.h"
#include "core/explain/explain.h"
#include "core/sample/inspector.h"

namespace watchdog {
namespace {

constexpr Millis kSpeakingTime = 700;
// A thread that waits in one of our calls raises by itself, well within this time.
constexpr Millis kSignalAfter = 60;
constexpr Millis kInsistAfter = 1000;
// Or posting. The coordinator waits a little longer for each rank.
constexpr Millis kDumpingTime = 1200;
constexpr Millis kRelayTime = 1000;
constexpr size_t kMostCases = 16;

bool hasMadeMismatchedCall(const Lane& lane, const Verdict& verdict) {
  const Report& report = verdict.report;
  const bool isCollective = report.op != opName(Op::Send) && report.op != opName(Op::Recv);
  return report.cause == Cause::Mismatch && verdict.speaker != kNoRank && !verdict.isRelayed &&
         isCollective && lane.info.label == report.group && *lane.info.seq >= report.seq;
}

bool needAbort(const Lanes& lanes) {
  return std::any_of(lanes.begin(), lanes.end(), std::mem_fn(&Lane::needsAbort));
}

} // namespace

Delivery::Delivery(std::shared_ptr<Recorder> recorder, Sampler& sampler, Host& host)
    : announcer(host), recorder_(std::move(recorder)), sampler_(sampler), host_(host) {}

Delivery::Case* Delivery::find(uint64_t verdict) {
  const auto found = std::find_if(cases_.begin(), cases_.end(), [&](const Case& each) {
    return each.incident->verdict.id == verdict;
  });
  return found != cases_.end() ? &*found : nullptr;
}

void Delivery::failLanes(Case& current) {
  const auto& named = current.incident->verdict.lanes;
  const auto lanes = recorder_->lanes();
  const auto isNamed = [&](const auto& lane) {
    return !lane->has(Trait::OnlyWarns) &&
           std::find(named.begin(), named.end(), lane->info.id) != named.end();
  };
  // The abort will hand this rank garbage, even if it arrived too late to be in the scope.
  const bool aborts = std::any_of(lanes.begin(), lanes.end(), [&](const auto& lane) {
    return isNamed(lane) && lane->isBusyOnStream() && lane->needsAbort();
  });
  // So has a mismatched call that completed.
  const bool isTainted = std::any_of(lanes.begin(), lanes.end(), [&](const auto& lane) {
    return isNamed(lane) && hasMadeMismatchedCall(*lane, current.incident->verdict);
  });
  recorder_->devicesPaused = recorder_->devicesPaused || aborts;
  current.inScope = current.inScope || aborts || isTainted;
  for (const Wait& wait : sampler_.waits()) {
    if (aborts && wait.isCall() && wait.hold == Hold::Likely) {
      for (const auto& thread : sampler_.threads()) {
        if (thread->id == wait.call.thread && thread->alive &&
            thread->ident != host_.mainThread()) {
          current.deviceCallers.push_back(thread->ident);
        }
      }
    }
  }
  const auto fails = [&](const auto& lane) {
    return isNamed(lane) || (aborts && lane->isBusyOnStream() && lane->canFail());
  };
  const bool abortIsShared = std::any_of(lanes.begin(), lanes.end(), [&](const auto& lane) {
    return lane->has(Trait::SharesAbort) && !lane->closed && fails(lane);
  });
  for (const auto& lane : lanes) {
    if (fails(lane) || (abortIsShared && lane->has(Trait::SharesAbort))) {
      lane->fail(current.incident);
      current.lanes.push_back(lane);
    }
  }
}

void Delivery::failTracedLane(Case& current) {
  const Wait* wait = sampler_.wait(current.tracedWait);
  for (const auto& lane : recorder_->lanes()) {
    if (wait != nullptr && lane->info.id == wait->lane && lane->canFail() && !lane->hasFailed()) {
      lane->fail(current.incident);
      current.lanes.push_back(lane);
    }
  }
}

void Delivery::passOn(Case& current, Lanes failed) {
  std::erase_if(
      failed, [&](const auto& lane) { return lane->info.world == current.incident->world; });
  for (const auto& lane : failed) {
    current.relayed.push_back(lane->info.id);
  }
  news_.push_back(
      {current.incident, std::move(failed),
       current.inScope && !current.raisesOnlyInCalls ? current.tracedWait : 0});
}

bool Delivery::areOtherWorldsTold(const Case& current) const {
  return std::all_of(current.relayed.begin(), current.relayed.end(), [&](LaneId lane) {
    return std::any_of(cases_.begin(), cases_.end(), [&](const Case& other) {
      return other.incident->released &&
             std::ranges::count(other.incident->verdict.lanes, lane) > 0;
    });
  });
}

// The case of the same report that another world has sent.
const Delivery::Case* Delivery::siblingOf(const Verdict& verdict, WorldId world) const {
  const auto found = std::find_if(cases_.begin(), cases_.end(), [&](const Case& each) {
    return each.incident->world != world &&
           each.incident->verdict.report.incident == verdict.report.incident &&
           (each.inScope || each.spared || each.rescue);
  });
  return found != cases_.end() ? &*found : nullptr;
}

// A signal cannot reach a main thread that has since blocked on some other group.
void Delivery::failBlockedLanes(Case& current) {
  for (const auto& thread : sampler_.threads()) {
    const Ticket ticket{thread->blockedOn};
    for (const auto& lane : recorder_->lanes()) {
      if (ticket.lane() == lane->info.number && thread->ident == host_.mainThread() &&
          lane->canFail() && !lane->hasFailed()) {
        lane->fail(current.incident);
        passOn(current, {lane});
        releaseLane(current, lane);
      }
    }
  }
}

// Gloo keeps the error of a call that nobody waits for in its Work, and the job goes on.
bool Delivery::onlyHasUnawaitedCalls(const Verdict& verdict) const {
  const auto lanes = recorder_->lanes();
  bool hasCalls = false;
  for (const Wait& wait : sampler_.waits()) {
    const auto endsTheJob = [&](const auto& lane) {
      return lane->info.id == wait.lane && !lane->has(Trait::DeadlineCanBeCaught);
    };
    if (std::find(verdict.lanes.begin(), verdict.lanes.end(), wait.lane) != verdict.lanes.end()) {
      if (wait.hold != Hold::None || std::any_of(lanes.begin(), lanes.end(), endsTheJob)) {
        return false;
      }
      hasCalls = true;
    }
  }
  return hasCalls;
}

void Delivery::enterScope(Case& current) {
  current.inScope = true;
  lastInScope_ = current.incident;
  recorder_->setIncidentInScope(current.incident);
  const auto isSetUp = [](const Wait& wait) {
    return wait.kind == WaitKind::Init || wait.kind == WaitKind::NewGroup;
  };
  current.raisesOnlyInCalls =
      current.incident->verdict.survivable && !current.spared && !needAbort(current.lanes) &&
      std::none_of(sampler_.waits().begin(), sampler_.waits().end(), isSetUp);
  current.lastResort.emplace(recorder_, sampler_, host_, current.incident);
  // Calls on other groups stay watched. What else the rank is in, this verdict has dealt with.
  for (const Wait& wait : sampler_.waits()) {
    if (!wait.isCall() && (wait.kind != WaitKind::Section || wait.isOverdue())) {
      sampler_.mute(wait.id);
    }
  }
}

void Delivery::announce(Case& current, Rank self, bool isNews) {
  const Verdict& verdict = current.incident->verdict;
  const std::shared_ptr<const Report> report(current.incident, &verdict.report);
  if (verdict.speaker == self && !verdict.isRelayed) {
    current.written = announcer.write(report);
  }
  if (verdict.speaker == self && isNews) {
    current.spoken = announcer.print(report);
  }
  if (verdict.poster == self && verdict.age == 0) {
    current.posted =
        announcer.post(sampler_.standing().settings, Event::Verdict, report->message, report);
  }
  if (verdict.logger == self && verdict.age == 0) {
    announcer.log(Event::Verdict, report->message, report);
  }
}

void Delivery::onVerdict(Verdict verdict, Rank self, Millis now, WorldId world) {
  if (!seen_.insert(verdict.id).second) {
    return;
  }
  if (cases_.size() >= kMostCases) {
    cases_.pop_front();
  }
  const Settings& settings = sampler_.standing().settings;
  const Case* sibling = siblingOf(verdict, world);
  // An abort hands out garbage, so it needs an exception of its own even after an earlier one.
  const bool raisesAfresh =
      sibling == nullptr ||
      (sibling->incident->raised && std::ranges::any_of(recorder_->lanes(), [&](const auto& lane) {
         return lane->needsAbort() && !lane->hasFailed() &&
                std::ranges::count(verdict.lanes, lane->info.id) > 0;
       }));
  const WaitId tracedWait = verdict.crossingRank == self ? verdict.crossingWait : 0;
  Case& current = cases_.emplace_back(
      Case{
          .incident = std::make_shared<Incident>(
              std::move(verdict), world, raisesAfresh ? nullptr : sibling->incident.get()),
          .tracedWait = tracedWait,
          .receivedAt = now});
  const auto incident = current.incident;
  announce(current, self, sibling == nullptr);
  const Life life = sampler_.standing().life;
  if (!settings.raises || (life != Life::Running && life != Life::Exiting)) {
    return;
  }
  if (world == kDefaultWorld ? !incident->verdict.breaksNothing() : !incident->verdict.survivable) {
    recorder_->hasHadVerdict = true;
  }
  current.inScope = incident->verdict.scope.contains(self);
  current.spared = incident->verdict.spared.contains(self);
  if (current.inScope && incident->verdict.survivable && onlyHasUnawaitedCalls(incident->verdict)) {
    current.inScope = false;
    current.spared = true;
  }
  failLanes(current);
  if (current.inScope && !incident->verdict.survivable) {
    failTracedLane(current);
  }
  if (current.inScope) {
    enterScope(current);
  }
  if (current.inScope || current.spared || !current.lanes.empty()) {
    passOn(current, current.lanes);
  }
  // A verdict without a speaker repeats an earlier one, for which the rescue has run.
  const bool rescues = settings.rescueTime > 0 && incident->verdict.speaker != kNoRank &&
                       !incident->verdict.skipsRescue && sibling == nullptr;
  if (current.inScope || current.spared || !current.lanes.empty() || rescues) {
    const std::lock_guard lock(mutex_);
    latest_ = incident;
  }
  if (incident->verdict.forestallsDump) {
    current.dumped = startDump(current);
  }
  if (rescues) {
    current.rescue = Rescue::start(recorder_, host_, incident);
  }
}

// On every rank, as torch does: the tools that read these dumps compare them all.
DoneFlag Delivery::startDump(const Case& current) {
  auto lanes = current.lanes;
  const auto others = recorder_->lanes();
  lanes.insert(lanes.end(), others.begin(), others.end());
  const auto lane = std::find_if(lanes.begin(), lanes.end(), [](const auto& each) {
    return each->has(Trait::DumpsAtTimeout) && !each->closed;
  });
  const bool withStacks = sampler_.standing().life == Life::Running;
  return lane != lanes.end() ? startTraceDump(*lane, withStacks) : nullptr;
}

bool Delivery::becomesReady(Case& current, Millis now) {
  const Millis spent = now - current.receivedAt;
  const Millis rescueTime = sampler_.standing().settings.rescueTime;
  const bool isRescuing = current.rescue && !current.rescue->isDone();
  if (current.ready || (!areOtherWorldsTold(current) && spent < kRelayTime + rescueTime) ||
      (!(isDone(current.spoken) && isDone(current.written)) && spent < kSpeakingTime) ||
      (!(isDone(current.dumped) && isDone(current.posted)) && spent < kDumpingTime) ||
      (isRescuing && spent < rescueTime)) {
    return false;
  }
  if (isRescuing && needAbort(current.lanes)) {
    current.rescue->stop();
    announcer.log(
        cat("the on_hang callback did not finish within ", duration(rescueTime),
            ". A copy from the GPU can block behind the stuck call, and would hold garbage once "
            "NCCL is aborted. So the callback is being stopped: do not use what it has saved"));
  } else if (isRescuing) {
    announcer.log(cat("the on_hang callback did not finish within ", duration(rescueTime)));
  }
  return current.ready = true;
}

void Delivery::releaseLane(Case& current, const std::shared_ptr<Lane>& lane) {
  // One thread each: an abort can wait for a kernel that is queued behind another group's.
  current.released.push_back(startFlagged("watchdog-abort", [lane] { lane->release(); }));
}

void Delivery::interrupt(const Case& current) {
  armedError.arm(current.incident, needAbort(current.lanes));
  if (current.deviceCallers.empty()) {
    host_.signalMainThread();
    return;
  }
  const std::string_view name = textsOf(current.incident->verdict.report.cause).errorClass;
  runBounded(
      "watchdog-gil", 200,
      [&host = host_, idents = std::set(current.deviceCallers.begin(), current.deviceCallers.end()),
       name] {
        for (const uint64_t ident : idents) {
          host.raiseIn(ident, name, nullptr);
        }
      });
  host_.signalMainThread();
}

// Not in one of our calls or in backward(), where a call may raise as well.
bool Delivery::mustForceMainThread() const {
  const auto mayWaitForDevice = [&](const auto& thread) {
    return thread->ident == host_.mainThread() && thread->hasCalled && thread->blockedOn == 0;
  };
  return !host_.canSignalMainThread() && recorder_->journal.backwardPassesRunning == 0 &&
         std::ranges::any_of(recorder_->threads(), mayWaitForDevice);
}

// An abort frees a blocked host with garbage, so the exception must be there before it. So does a
// peer's, which may come before this rank hears of the release.
void Delivery::forestallAbort(Case& current) {
  // A call may have slipped onto a device between the flag and now.
  if (!current.inScope && std::ranges::any_of(current.lanes, &Lane::isBusyOnStream)) {
    enterScope(current);
  }
  if (!current.inScope || !needAbort(current.lanes)) {
    return;
  }
  if (current.means == Means::None) {
    current.means = Means::Signal;
    if (mustForceMainThread()) {
      current.deviceCallers.push_back(host_.mainThread());
    }
    interrupt(current);
  } else if (!current.incident->raisedInMain) {
    // Another verdict may have taken its place since, or an actor may have been idle.
    armedError.arm(current.incident, needAbort(current.lanes));
    host_.signalMainThread();
  }
}

void Delivery::onRelease(uint64_t verdict, Millis now) {
  Case* current = find(verdict);
  if (current == nullptr || current->incident->released) {
    return;
  }
  current->incident->released = true;
  forestallAbort(*current);
  if (current->inScope) {
    current->insistsSince = now;
  }
  for (const auto& lane : current->lanes) {
    releaseLane(*current, lane);
  }
  recorder_->devicesPaused = false;
}

void Delivery::onEnforce(uint64_t verdict, Millis now) {
  Case* current = find(verdict);
  if (current != nullptr && current->spared && !current->inScope && current->incident->released) {
    enterScope(*current);
    failBlockedLanes(*current);
    forestallAbort(*current);
    current->insistsSince = now;
  }
}

// A call with a timeout of its own ends by itself, with the error that its caller asked for.
bool Delivery::isBlockedOnFailedCall(const Case& current) const {
  return std::any_of(sampler_.threads().begin(), sampler_.threads().end(), [&](const auto& thread) {
    const Ticket ticket{thread->blockedOn};
    return !thread->waitIsTimed &&
           std::any_of(current.lanes.begin(), current.lanes.end(), [&](const auto& lane) {
             const auto record =
                 lane->info.number == ticket.lane() ? lane->read(ticket) : std::nullopt;
             return record && lane->failureOf(record->signature) == current.incident;
           });
  });
}

void Delivery::insist(Case& current, Millis now) {
  const Millis spent = now - current.insistsSince;
  if (current.lastResort && !current.incident->raised) {
    current.lastResort->checkUnfreed(current.lanes, now);
  }
  if (current.raisesOnlyInCalls && !current.incident->raised && !isBlockedOnFailedCall(current)) {
    current.insistsSince = now;
    return;
  }
  if (!current.incident->raised && !host_.isFinalizing()) {
    if (current.means == Means::None && spent >= kSignalAfter) {
      current.means = Means::Signal;
      interrupt(current);
    } else if (current.means == Means::Signal && spent >= kInsistAfter) {
      current.means = Means::Force;
      failBlockedLanes(current);
      startDetached("watchdog-gil", [&host = host_, incident = current.incident] {
        host.raiseIn(
            host.mainThread(), textsOf(incident->verdict.report.cause).errorClass, nullptr);
      });
    }
  }
  const SiteId interruptedAt = armedError.takenAt(current.incident);
  const bool isReleased = std::all_of(current.released.begin(), current.released.end(), isDone);
  if (current.lastResort) {
    current.lastResort->check(spent, interruptedAt, isReleased);
  }
}

std::vector<std::shared_ptr<Incident>> Delivery::tick(Millis now) {
  std::vector<std::shared_ptr<Incident>> ready;
  for (Case& current : cases_) {
    const Verdict& verdict = current.incident->verdict;
    if (becomesReady(current, now)) {
      if (!current.incident->released) {
        forestallAbort(current);
      }
      ready.push_back(current.incident);
    }
    if (!current.incident->released && now - current.receivedAt >= verdict.releaseWithin) {
      onRelease(verdict.id, now);
    }
    // It has come to the failed call after all. Should that end it, the others must hear why.
    if (current.spared && current.incident->raised &&
        verdict.report.incident == cases_.back().incident->verdict.report.incident) {
      lastInScope_ = current.incident;
    }
    if (current.insistsSince != kNever) {
      insist(current, now);
    }
  }
  return ready;
}

bool Delivery::isBusy() const {
  return std::any_of(cases_.begin(), cases_.end(), [](const Case& each) {
    return !each.ready || (each.insistsSince != kNever && each.means == Means::None &&
                           !each.incident->raised && !each.raisesOnlyInCalls);
  });
}

bool Delivery::isSpeaking() const {
  return announcer.isAtWork() ||
         std::any_of(cases_.begin(), cases_.end(), [](const Case& each) { return !each.ready; });
}

bool Delivery::awaitsRelease() const {
  return std::any_of(
      cases_.begin(), cases_.end(), [](const Case& each) { return !each.incident->released; });
}

bool Delivery::isAtWorkIn(WorldId world) const {
  return std::any_of(cases_.begin(), cases_.end(), [&](const Case& each) {
    return each.incident->world == world && !each.incident->released;
  });
}

uint64_t Delivery::lastInScope(WorldId world) const {
  if (!lastInScope_) {
    return 0;
  }
  return lastInScope_->world == world ? lastInScope_->verdict.id
                                      : lastInScope_->verdict.report.incident;
}

void Delivery::forgetWorld(WorldId world) {
  std::erase_if(cases_, [&](const Case& each) {
    if (each.incident->world == world) {
      each.incident->released = true;
    }
    return each.incident->world == world;
  });
  // The other worlds must still hear why this process ends, if it does.
  if (lastInScope_ && lastInScope_->world == kDefaultWorld && world == kDefaultWorld &&
      std::ranges::all_of(
          recorder_->lanes(), [](const auto& lane) { return lane->info.world == kDefaultWorld; })) {
    lastInScope_.reset();
  }
  recorder_->devicesPaused = recorder_->devicesPaused && awaitsRelease();
  armedError.forgetWorld(world);
}

void Delivery::standDown() {
  for (Case& current : cases_) {
    try {
      onRelease(current.incident->verdict.id, 0);
    } catch (const std::system_error&) {
      std::for_each(
          current.lanes.begin(), current.lanes.end(), [](const auto& lane) { lane->release(); });
    }
  }
  if (host_.isFinalizing()) {
    return;
  }
  for (const auto& lane : recorder_->lanes()) {
    // Bounded, so that disable() has done its work when it returns.
    // After a fault, no hook will be there to retire a failed lane before its destructor waits.
    const auto leave = [lane] {
      hasFaulted() && lane->hasFailed() ? lane->retire() : lane->standDown();
    };
    try {
      runBounded("watchdog-timer", lane->hasPendingCalls() ? 0 : 100, leave);
    } catch (const std::system_error&) {
      leave(); // no thread is to be had, and this one has nothing left to do
    }
  }
}

std::shared_ptr<Incident> Delivery::latest() const {
  const std::lock_guard lock(mutex_);
  return latest_;
}

} // namespace watchdog
