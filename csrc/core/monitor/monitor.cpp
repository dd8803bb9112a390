#include "core/monitor/monitor.h"

#include <algorithm>
#include <system_error>

#include "core/base/detached.h"
#include "core/deliver/hold.h"
#include "core/deliver/output.h"
#include "core/monitor/monitor_loop.h"
#include "core/wording/explain.h"

namespace watchdog {

Monitor::Monitor(const std::shared_ptr<Recorder>& recorder, Host& host, Rank rank, Network& network)
    : loop_(std::make_shared<MonitorLoop>(recorder, host, rank, network)) {}

void Monitor::start() {
  startDetached("watchdog-start", [loop = loop_] { loop->run(); });
}

Delivery& Monitor::delivery() {
  return loop_->local.delivery;
}

void Monitor::awaitRescues(Millis patience) {
  const Settings settings = loop_->local.recorder->processState().settings;
  if (settings.raises && settings.rescueTime > 0) {
    loop_->tasks.run(patience, [&loop = *loop_] {
      return loop.local.delivery.hasOpenVerdict() || !loop.worlds().hasPeers();
    });
    loop_->tasks.run(
        std::min<Millis>(settings.rescueTime, INT32_MAX) + kTaskTime,
        [&loop = *loop_] { return !loop.local.delivery.awaitsRelease(); });
  }
  awaitAbort();
}

std::shared_ptr<Incident> Monitor::awaitAbort() {
  Recorder& recorder = *loop_->local.recorder;
  auto incident = loop_->local.host.quarantine.isExpected() ? delivery().latest() : nullptr;
  // The ranks wait for on_hang before they raise, so a call inside on_hang must not wait for them.
  if (!incident || incident->released || recorder.thread().isRescuing) {
    return nullptr;
  }
  awaitRelease(recorder, *incident);
  return incident;
}

void Monitor::checkBackends() {
  Lanes lanes = loop_->local.recorder->lanes();
  std::erase_if(lanes, [](const auto& lane) { return !lane->has(Trait::OrderedByStream); });
  if (lanes.empty()) {
    return;
  }
  try {
    runBounded("watchdog-look", kBackendCheckTime, [lanes] {
      std::ranges::for_each(lanes, &Lane::checkBackend);
    });
  } catch (const std::system_error&) {
    return; // No thread can be started, and the check could block this one for good.
  }
}

void Monitor::announceAbort(Millis faultAt) {
  Recorder& recorder = *loop_->local.recorder;
  const auto hasVerdict = [&recorder] { return recorder.hasJustNotedFault(); };
  loop_->tasks.run(
      std::max<Millis>(faultAt + kAbortDelay - steadyMillis(), 0),
      [&loop = *loop_, hasVerdict] { return hasVerdict() || !loop.worlds().hasPeers(); });
  awaitRescues(kTaskTime);
  const auto report = std::make_shared<Report>();
  const bool isWorded = loop_->tasks.run(kFarewellTime, [&loop = *loop_, hasVerdict, report] {
    const Identity& self = loop.worlds().home().channel.self();
    const Recorder::ProcessState processState = loop.local.recorder->processState();
    *report = reportOfGpuFault(self, processState, loop.local.machine.afterGpuFault());
    report->endsJob = true;
    // Torchrun ends the other ranks before they miss this one, so no verdict would come.
    if (processState.settings.isUnderTorchrun && !hasVerdict()) {
      loop.local.delivery.announcer.announceAlone(processState.settings, *report);
    }
    return true;
  });
  if (isWorded) {
    writeLauncherError(*report);
  }
  recorder.endLife(Life::Crashed);
  reportAndWait();
}

void Monitor::awaitComparison() {
  loop_->tasks.run(kTaskTime, [&loop = *loop_, asked = false]() mutable {
    if (!std::exchange(asked, true)) {
      loop.worlds().askForComparisons();
    }
    return !loop.worlds().awaitsComparisons() || loop.local.delivery.hasOpenVerdict();
  });
}

// The backends are checked first, so that the report of this rank's end includes any GPU fault.
void Monitor::flush(const std::function<void(Recorder::ProcessState&)>& change) {
  checkBackends();
  loop_->local.recorder->update(change);
  reportAndWait();
}

void Monitor::reportAndWait() {
  // An exiting rank flushes several times, and its coordinator may be frozen. The long wait for the
  // peers to raise therefore happens only once for each verdict.
  const auto incident = delivery().latest();
  const uint64_t verdict = incident ? incident->verdict.id : 0;
  // A rank that only destroyed its default group is not exiting, so need not wait for its peers.
  const bool awaitsPeers = loop_->local.recorder->processState().life != Life::Destroyed &&
                           peersAwaitedFor_.exchange(verdict) != verdict;
  const Millis limit = kFarewellTime + (awaitsPeers ? kExitPatience : 0);
  loop_->tasks.run(limit, [&loop = *loop_, sent = false]() mutable {
    if (!std::exchange(sent, true)) {
      loop.worlds().reportForReceipts();
    }
    return loop.worlds().canLeave() && !loop.local.delivery.isSpeaking();
  });
}

void Monitor::stop(Life life) {
  checkBackends();
  loop_->local.recorder->endLife(life);
  reportAndWait();
  loop_->tasks.run(kTaskTime, [&loop = *loop_] {
    loop.stop();
    // Returning false keeps the task open, so the caller waits until the monitor has ended.
    return false;
  });
}

std::optional<Monitor::Invitation> Monitor::openWorld(const Entrance& entrance) {
  const auto invitation = std::make_shared<Invitation>();
  const bool opened = loop_->tasks.run(kTaskTime, [&loop = *loop_, entrance, invitation] {
    if (const Membership* membership = loop.worlds().enter(entrance)) {
      *invitation = {membership->channel.self().address, membership->channel.token()};
    }
    return true;
  });
  return opened && invitation->address.port != 0 ? std::optional(*invitation) : std::nullopt;
}

bool Monitor::follow(const Invitation& invitation, WorldId world) {
  const auto joined = std::make_shared<std::atomic<bool>>(false);
  loop_->tasks.run(
      kJoiningTime, [&loop = *loop_, invitation, world, joined, dialled = false]() mutable {
        Membership* membership = loop.worlds().find(world);
        if (membership == nullptr) {
          return true;
        }
        Channel& channel = membership->channel;
        if (!std::exchange(dialled, true)) {
          channel.follow(invitation.address, invitation.token, loop.local.now);
        }
        *joined = channel.isFollowing();
        return !channel.isSearching();
      });
  return *joined;
}

void Monitor::closeWorld(Life life) {
  loop_->local.recorder->endLife(life);
  reportAndWait();
  loop_->tasks.run(kTaskTime, [&loop = *loop_] {
    loop.local.recorder->clearWorld();
    loop.local.delivery.forgetWorld(kDefaultWorld, loop.local.now);
    loop.worlds().enter({.self = {.rank = loop.worlds().find(kDefaultWorld)->channel.self().rank}});
    return true;
  });
}

void Monitor::leaveWorld(WorldId world) {
  loop_->tasks.run(kTaskTime, [&loop = *loop_, world] {
    loop.worlds().leave(world);
    return true;
  });
}

bool Monitor::isIn(WorldId world) {
  const auto isIn = std::make_shared<std::atomic<bool>>(false);
  loop_->tasks.run(kTaskTime, [&loop = *loop_, world, isIn] {
    const Membership* membership = loop.worlds().find(world);
    *isIn = membership != nullptr && membership->leftAt() == kNever;
    return true;
  });
  return *isIn;
}

std::optional<std::string> Monitor::status(bool withStacks) {
  const auto json = std::make_shared<std::string>();
  const auto step = [&loop = *loop_, withStacks, json, asked = false]() mutable {
    if (!std::exchange(asked, true)) {
      const auto keep = [json](std::string text) { *json = std::move(text); };
      loop.local.queries.ask(
          loop.worlds().home().channel, keep, {.withStacks = withStacks}, loop.local.now);
    }
    return !json->empty();
  };
  return loop_->tasks.run(kStatusPatience, step) ? std::optional(*json) : std::nullopt;
}

} // namespace watchdog
