#include "python/runtime.h"

#include <pthread.h>

#include "base/errand.h"
#include "base/fault.h"
#include "intercept/gloo_crash.h"
#include "intercept/intercept.h"
#include "python/frames.h"
#include "python/gil.h"
#include "python/python_host.h"

namespace watchdog {
namespace {

Runtime* running = new Runtime; // never freed: its threads outlive static destructors

void abandonInChild() {
  running = new Runtime;
  abandonIntercepting();
}

// After Python's own shut-down, so that this rank's last calls are all behind it.
void finishAtExit() {
  if (*running) {
    running->monitor->stop(Life::Finished);
    // One that a CUDA graph held up has only now gone on, into libraries that exit takes down.
    awaitAborts(1000);
  }
}

void reconfigure(const Runtime& runtime, const Settings& settings) {
  const bool raised = runtime.recorder->raises;
  runtime.recorder->update([&](auto& standing) { standing.settings = settings; });
  if (raised && !settings.raises) {
    const GilReleased released;
    for (const auto& lane : runtime.recorder->lanes()) {
      runErrand("watchdog-timer", 100, [lane] { lane->standDown(); });
    }
    stopCatchingGlooCrashes();
  }
}

} // namespace

Runtime Runtime::current() {
  return *running && running->recorder->active && !hasFaulted() ? *running : Runtime{};
}

std::shared_ptr<Incident> Runtime::latestIncident() {
  return *running ? running->monitor->delivery().latest() : nullptr;
}

std::shared_ptr<Incident> Runtime::takeInterrupt() {
  return *running
             ? running->monitor->delivery().takeInterrupt(currentSite(running->recorder->sites))
             : nullptr;
}

void Runtime::start(const Settings& settings, Rank rank) {
  [[maybe_unused]] static const bool hooked =
      pthread_atfork(nullptr, nullptr, abandonInChild) == 0 && Py_AtExit(finishAtExit) == 0;
  if (const Runtime runtime = current()) {
    reconfigure(runtime, settings);
    return;
  }
  stop();
  clearFault();
  const auto recorder = std::make_shared<Recorder>(settings);
  const auto monitor = std::make_shared<Monitor>(recorder, PythonHost::instance(), rank);
  monitor->start();
  *running = {recorder, monitor};
  startIntercepting(recorder, [weak = std::weak_ptr(monitor)](const std::string& text) {
    if (const auto strong = weak.lock()) {
      strong->delivery().log(text);
    }
  });
}

void Runtime::stop() {
  const Runtime runtime = std::exchange(*running, {});
  if (runtime) {
    stopIntercepting();
    const GilReleased released;
    runtime.monitor->stop(Life::Disabled);
    runtime.recorder->dropLanes();
  }
}

} // namespace watchdog
