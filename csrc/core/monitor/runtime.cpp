#include "core/monitor/runtime.h"

#include <pthread.h>

#include "core/base/detached.h"
#include "core/base/fault.h"
#include "core/deliver/hold.h"
#include "core/host/host.h"

namespace watchdog {
namespace {

// This is never freed, because its threads outlive static destructors.
Runtime* running = new Runtime;

std::vector<Adapter*>& adapters = *new std::vector<Adapter*>;

void abandonInChild() {
  running = new Runtime;
  for (Adapter* adapter : adapters) {
    adapter->abandon();
  }
}

void reconfigure(const Runtime& runtime, const Settings& settings) {
  const bool raised = runtime.recorder->raises;
  runtime.recorder->update([&](auto& processState) { processState.settings = settings; });
  if (raised && !settings.raises) {
    for (Adapter* adapter : adapters) {
      adapter->stopRaising();
    }
    const GilReleased released;
    for (const auto& lane : runtime.recorder->lanes()) {
      runBounded("watchdog-timer", kStandDownTime, [lane] { lane->standDown(); });
    }
  }
}

} // namespace

Runtime& Runtime::ofProcess() {
  return *running;
}

Runtime Runtime::current() {
  return *running && running->recorder->active && !hasFaulted() ? *running : Runtime{};
}

std::shared_ptr<Incident> Runtime::latestIncident() {
  return *running ? running->monitor->delivery().latest() : nullptr;
}

void Runtime::holdInterrupt() {
  if (const Runtime runtime = current()) {
    runtime.monitor->delivery().armedError.hold(*runtime.recorder);
  }
}

std::shared_ptr<Incident> Runtime::takeInterrupt() {
  const auto incident = *running ? running->monitor->delivery().armedError.take(
                                       processHost().currentSite(running->recorder->sites))
                                 : nullptr;
  if (incident) {
    processHost().quarantine.begin(*incident);
  }
  if (incident && incident->exitReason != nullptr) {
    awaitExit(*std::shared_ptr(running->recorder), *incident);
  }
  return incident;
}

void Runtime::deflectInterrupt() {
  if (*running) {
    running->monitor->delivery().armedError.deflect(*running->recorder, processHost());
  }
}

void Runtime::start(const Settings& settings, Rank rank, Network& network) {
  [[maybe_unused]] static const bool hooked = pthread_atfork(nullptr, nullptr, abandonInChild) == 0;
  if (const Runtime runtime = current()) {
    reconfigure(runtime, settings);
    return;
  }
  stop();
  setFaulted(false);
  const auto recorder = std::make_shared<Recorder>(settings);
  const auto monitor = std::make_shared<Monitor>(recorder, processHost(), rank, network);
  monitor->start();
  *running = {recorder, monitor};
  const Notify notify = [weak = std::weak_ptr(monitor)](const std::string& text) {
    if (const auto strong = weak.lock()) {
      strong->delivery().announcer.log(text);
    }
  };
  for (Adapter* adapter : settings.intercepts ? adapters : std::vector<Adapter*>{}) {
    adapter->start(recorder, notify);
  }
}

void Runtime::stop() {
  // We let an NCCL abort that is under way finish first. Without the monitor, the rank could
  // neither learn that its peers are ready nor signal a main thread that waits for the GPU.
  if (const Runtime runtime = current()) {
    const GilReleased released;
    const auto incident = runtime.monitor->awaitAbort();
    if (incident && runtime.recorder->thread().ident != processHost().mainThread()) {
      pollUntil(kGiveUpAt, [&] { return incident->raisedInMain || incident->closed; });
    }
  }
  const Runtime runtime = std::exchange(*running, {});
  if (runtime) {
    for (Adapter* adapter : adapters) {
      adapter->stop();
    }
    const GilReleased released;
    runtime.monitor->stop(Life::Disabled);
    runtime.recorder->dropLanes();
  }
}

void Runtime::finish() {
  if (*running) {
    running->monitor->stop(Life::Finished);
    // An abort that a CUDA graph held up resumes only now, in libraries that exit() will unload.
    awaitAborts(kExitStepTime);
  }
}

void Runtime::add(Adapter& adapter) {
  adapters.push_back(&adapter);
}

} // namespace watchdog
