#include "core/monitor/membership.h"

#include "core/base/fault.h"
#include "core/base/process.h"
#include "core/sample/timeline_builder.h"
#include "core/sample/world_view.h"
#include "core/wording/explain.h"

namespace watchdog {
namespace {

Identity inThisProcess(Identity self, const Recorder& recorder) {
  self.jobId = recorder.processState().settings.jobId;
  self.nonce = self.nonce != 0 ? self.nonce : randomNumber();
  self.pid = os().pid();
  self.pidSpace = os().pidSpace();
  self.host = os().hostName();
  return self;
}

} // namespace

Membership::Membership(LocalRank& local, EventLoop& loop, Entrance entrance, uint64_t firstTag)
    : world(entrance.world),
      mayBeHome(entrance.mayBeHome),
      lifeline(
          world == kDefaultWorld && !entrance.self.address.host.empty()
              ? loop.network.holdLifeline(entrance.self)
              : nullptr),
      channel(
          loop,
          inThisProcess(entrance.self, *local.recorder),
          [this](Message message) { onMessage(std::move(message)); },
          firstTag),
      local_(local),
      network_(loop.network),
      joinedAt_(local.now),
      late_(entrance.late),
      reporter_(local.sampler, local.host, local.machine, entrance.self, world, late_) {
  local.machine.watchInterfaces(entrance.interfaces);
  if (world == kDefaultWorld) {
    local.delivery.voter.forgetWorld();
  }
}

void Membership::leave() {
  leftAt_ = local_.now;
  reporter_.leave();
  reportForReceipt();
}

uint32_t Membership::timedCallsFor(const Inquiry& inquiry) const {
  const Identity& self = channel.self();
  if (inquiry.withTimelines) {
    return mostTimedCallsOf(self.worldSize);
  }
  const bool mayBeReported = inquiry.depth >= Depth::Sites && inquiry.witnesses.contains(self.rank);
  return mayBeReported ? kTimedCallsInReport : 0;
}

void Membership::report(Status status, uint32_t timedCalls) {
  if (const auto offset = clockOffset_.get()) {
    // A rank that has left cannot be asked again, so its last words serve a later report.
    const bool isLastWords = status.snapshot.hasLeft() && !status.snapshot.sites.empty();
    if (timedCalls > 0 || isLastWords) {
      TimelineBuilder builder(*local_.recorder, world, *offset);
      builder.addCalls(0, std::max(timedCalls, kTimedCallsInReport));
      status.snapshot.timeline = builder.finish();
    }
    status.sentAt = clockOffset_.isExact() ? kNotYet : steadyMicros() + *offset;
  }
  status.snapshot.verdict = local_.delivery.lastInScope(world);
  status.wantsReceipt = wantsReceipt_;
  status.wantsComparison = awaitsComparison();
  if (status.snapshot.life != Life::Running) {
    lifeline.reset();
  }
  channel.report(Message(std::move(status)));
}

void Membership::watch(const Identity& neighbour) {
  if (neighbour.pid != os().pid() &&
      std::exchange(neighbourNonce_, neighbour.nonce) != neighbour.nonce) {
    neighbourWatch_ = network_.watchLifeline(
        neighbour, [neighbour, deaths = deaths_, recorder = local_.recorder](Death death) {
          {
            const std::lock_guard lock(deaths->mutex);
            deaths->seen.emplace_back(neighbour, std::move(death));
          }
          recorder->wakeMonitor();
        });
  }
}

// Tells the coordinator of neighbours that were killed. Torchrun ends this rank before a verdict
// could come, so under torchrun this rank first writes a report by itself.
void Membership::announceDeaths() {
  std::unique_lock lock(deaths_->mutex);
  auto seen = std::exchange(deaths_->seen, {});
  lock.unlock();
  const Settings& settings = local_.sampler.processState().settings;
  for (auto& [dead, death] : seen) {
    Recorder& recorder = *local_.recorder;
    if (death.signal != 0 && settings.isUnderTorchrun && !local_.delivery.hasOpenVerdict() &&
        !recorder.hasJustNotedFault()) {
      Report report = reportOfDeath(dead, death);
      report.endsJob = settings.raises;
      local_.delivery.announcer.announceAlone(settings, report);
      death.reportPath = report.path;
      death.isPosted = settings.webhook != nullptr;
      recorder.faultNotedAt = steadyMillis();
    }
    channel.reportDeath(dead, death);
  }
}

void Membership::reportIfDue() {
  announceDeaths();
  if (auto timeline = profiler_.takeAnswer()) {
    channel.report(std::move(*timeline));
  }
  if (auto status = reporter_.due(local_.now)) {
    report(std::move(*status));
  }
}

void Membership::reportForReceipt() {
  wantsReceipt_ = true;
  local_.sampler.sample(local_.now);
  report(reporter_.routine(local_.now));
}

void Membership::askForComparison() {
  local_.sampler.sample(local_.now);
  const uint64_t calls = local_.sampler.progress();
  const Rank worldSize = channel.self().worldSize;
  if (std::exchange(callsCompared_, calls) != calls && worldSize > 1 && leftAt_ == kNever) {
    comparisonDueAt_ = local_.now + answerTimeOf(worldSize);
    report(reporter_.routine(local_.now));
  }
}

void Membership::withdraw() {
  if (hasFaulted()) {
    channel.report(Status{.snapshot = {.life = Life::Disabled}});
    channel.tick(local_.now);
  }
  if (hasFaulted() || wantsReceipt_) {
    channel.leakListener();
  }
}

void Membership::onMessage(Message message) {
  Sampler& sampler = local_.sampler;
  Delivery& delivery = local_.delivery;
  if (std::holds_alternative<Welcome>(message)) {
    clockOffset_ = {};
    sampler.sample(local_.now);
    report(reporter_.routine(local_.now));
    if (world == kDefaultWorld) {
      delivery.voter.onWelcome();
    }
    if (sampler.home == world) {
      local_.queries.askAgain(channel);
    }
  } else if (auto* inquiry = std::get_if<Inquiry>(&message)) {
    // A coordinator that asks for stacks has found something, and needs time to confirm it.
    if (awaitsComparison() && inquiry->depth >= Depth::Stacks) {
      comparisonDueAt_ = local_.now + answerTimeOf(channel.self().worldSize);
    }
    takeIn(world, *inquiry);
    report(
        reporter_.answer(*inquiry, [this] { return local_.readClock(); }), timedCallsFor(*inquiry));
  } else if (const auto* pulse = std::get_if<Pulse>(&message)) {
    clockOffset_.onPulse(*pulse, steadyMicros());
    if (sampler.home == world) {
      local_.recorder->pollClock.align(clockOffset_.get().value_or(0));
    }
  } else if (const auto* request = std::get_if<TimelineRequest>(&message)) {
    if (const auto offset = clockOffset_.get()) {
      profiler_.begin(*request, *offset);
    }
  } else if (const auto* extension = std::get_if<ExtendDeadline>(&message)) {
    sampler.restartClock(extension->wait, local_.now, extension->granted);
  } else if (const auto* cleared = std::get_if<FenceCleared>(&message)) {
    for (const auto& lane : local_.recorder->lanes()) {
      if (lane->info.id == cleared->lane) {
        lane->isVouchedFor = cleared->isVouchedFor;
      }
    }
    local_.recorder->leave(cleared->wait);
  } else if (const auto* notice = std::get_if<Notice>(&message)) {
    delivery.announcer.announce(sampler.processState().settings, *notice);
    if (notice->event == Event::Verdict) {
      local_.recorder->faultNotedAt = steadyMillis();
    }
  } else if (const auto* neighbour = std::get_if<Neighbour>(&message)) {
    watch(neighbour->identity);
  } else if (auto* verdict = std::get_if<Verdict>(&message)) {
    // A rank that was enabled in mid-job has evidently survived any verdict from before that.
    if (late_ && verdict->age > local_.now - joinedAt_) {
      return;
    }
    local_.recorder->faultNotedAt = steadyMillis();
    sampler.catchUpWithDevices();
    sampler.sample(local_.readClock());
    takeIn(world, *verdict);
    delivery.onVerdict(std::move(*verdict), channel.self().rank, local_.now, world);
  } else if (const auto* step = std::get_if<VerdictStep>(&message)) {
    delivery.onStep(*step, local_.now);
  } else if (auto* ruling = std::get_if<Ruling>(&message)) {
    delivery.onRuling(std::move(*ruling), local_.now);
  } else if (auto* answer = std::get_if<Answer>(&message)) {
    local_.queries.onAnswer(std::move(*answer));
  } else if (std::holds_alternative<Receipt>(message)) {
    wantsReceipt_ = false;
  } else if (std::holds_alternative<LastCallsCompared>(message)) {
    comparisonDueAt_ = -kNever;
  } else if (
      std::holds_alternative<Trace>(message) || std::holds_alternative<TraceResult>(message)) {
    forOtherWorlds.push_back(std::move(message));
  }
}

} // namespace watchdog
