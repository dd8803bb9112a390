
#include <thread>

#include "core/base/detached.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/deliver/fence.h"
#include "core/deliver/hold.h"
#include "core/host/host.h"
#include "core/wording/explain.h"
#include "python/bindings.h"
#include "python/offline.h"

namespace py = pybind11;

namespace watchdog {
namespace {

using MaybeJson = std::optional<std::string>;

MaybeJson jsonOf(const std::shared_ptr<Incident>& incident) {
  return incident ? MaybeJson(toJson(incident->verdict.report)) : std::nullopt;
}

std::vector<std::pair<std::string_view, std::string_view>> causes() {
  std::vector<std::pair<std::string_view, std::string_view>> rows;
  rows.reserve(kCauses.size());
  for (const CauseTexts& cause : kCauses) {
    rows.emplace_back(cause.name, cause.errorClass);
  }
  return rows;
}

// Python passes infinity for "never".
Millis millisOf(double seconds) {
  return seconds >= 1e12 ? kNever
                         : std::max<Millis>(std::llround(seconds * 1000), seconds > 0 ? 1 : 0);
}

void start(
    py::handle host,
    uint64_t mainThread,
    Rank rank,
    Settings settings,
    std::optional<Webhook> webhook) {
  [[maybe_unused]] static const bool hooked = Py_AtExit(Runtime::finish) == 0;
  if (!Runtime::current()) {
    attachHost(host, mainThread);
  }
  settings.webhook = webhook ? std::make_shared<const Webhook>(std::move(*webhook)) : nullptr;
  settings.jobId = printable(settings.jobId, 100);
  Runtime::start(settings, rank);
}

WaitId enter(
    const Runtime& runtime,
    const std::string& kind,
    double limit,
    const Text& name,
    const Text& note,
    RankSet members,
    WorldId world) {
  const bool splits = kind == "split";
  const WaitKind region = kind == "init"                  ? WaitKind::Init
                          : kind == "new_group" || splits ? WaitKind::NewGroup
                                                          : WaitKind::Section;
  return runtime.recorder->enter(
      {.kind = region,
       .world = world,
       .call = {.site = currentSite(runtime.recorder->sites)},
       .splits = splits,
       .limit = millisOf(limit),
       .name = printable(name, 100),
       .note = printable(note, 400),
       .members = std::move(members)});
}

void leave(const Runtime& runtime, WaitId region) {
  if (region != 0) {
    runtime.recorder->leave(region);
  }
}

// Takes torch's error from the set-up of a group. Returns the verdict to raise instead, if any.
MaybeJson explainError(
    const Runtime& runtime, WaitId region, const Text& error, bool mayHaveCause) {
  ++runtime.recorder->failedWaits;
  const GilReleased released;
  if (!runtime.recorder->raises) {
    if (mayHaveCause) {
      awaitNote(*runtime.recorder, [&] { runtime.recorder->setError(region, error); });
    }
    return std::nullopt;
  }
  // An earlier verdict is the cause only if this rank is still due to raise it.
  const auto earlier = runtime.monitor->delivery().latest();
  const auto unraised = [&] {
    const auto incident = runtime.monitor->delivery().latest();
    const bool isDue = incident && !incident->raised &&
                       (incident != earlier ||
                        (!incident->closed && incident == runtime.recorder->incidentInScope()));
    return isDue ? incident : nullptr;
  };
  if (mayHaveCause) {
    runtime.recorder->setError(region, error);
    pollUntil(kCausePatience, [&] { return unraised() != nullptr; });
  }
  const auto incident = unraised();
  if (incident) {
    beginRaise(*runtime.recorder, *incident, 0);
  }
  return jsonOf(incident);
}

MaybeJson fence(const Runtime& runtime) {
  if (runtime.recorder->thread().isRescuing) {
    throw std::runtime_error(
        "watchdog: the on_hang callback may not call fence(), because the other ranks cannot "
        "answer");
  }
  const SiteId site = currentSite(runtime.recorder->sites);
  const GilReleased released;
  return jsonOf(awaitFence(*runtime.recorder, site, [] {
    std::this_thread::sleep_for(std::chrono::microseconds(kFencePollMicros));
    const py::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }));
}

// Returns the labels of the groups whose calls the latest fence could not compare on all members.
std::vector<std::string> groupsNotVouchedFor(const Runtime& runtime) {
  std::vector<std::string> labels;
  for (const auto& lane : runtime.recorder->lanes()) {
    const bool hasPeers = !lane->closed && !lane->isGone() && lane->members.size() != 1;
    if (hasPeers && (!lane->canBeFenced() || lane->members.empty() || !lane->isVouchedFor)) {
      labels.push_back(lane->info.label);
    }
  }
  return labels;
}

MaybeJson status(const Runtime& runtime, bool withStacks) {
  const GilReleased released;
  return runtime.monitor->status(withStacks);
}

bool isRunning() {
  if (const Runtime runtime = Runtime::current();
      runtime && runtime.recorder->wakeDescriptor() < 0) {
    // The job has closed our descriptor. The monitor would notice too, but only when it next wakes.
    reportFault("watchdog", kDescriptorWasClosed);
  }
  return static_cast<bool>(Runtime::current());
}

uint64_t alarmChanges(const Runtime& runtime) {
  return runtime.recorder->alarmClock->changes();
}

} // namespace
} // namespace watchdog

PYBIND11_MODULE(_native, module, py::mod_gil_not_used()) {
  using namespace watchdog;
  bindHost(module);
  module.def("learn_interpreter", learnInterpreter);
  py::enum_<KnownCode>(module, "KnownCode")
      .value("NONE", KnownCode::None)
      .value("DEBUGGER", KnownCode::Debugger)
      .value("AWAITS_FUTURE", KnownCode::AwaitsFuture)
      .value("AWAITS_DEVICE", KnownCode::AwaitsDevice)
      .value("AWAITS_STREAM", KnownCode::AwaitsStream)
      .value("AWAITS_TASK", KnownCode::AwaitsTask)
      .value("SAVES", KnownCode::Saves);
  py::enum_<Host::Duty>(module, "Duty")
      .value("UNKNOWN", Host::Duty::Unknown)
      .value("HOUSEKEEPING", Host::Duty::Housekeeping)
      .value("IDLE", Host::Duty::Idle);
  module.def("know_code", knowCode);
  module.def("to_millis", millisOf);
  module.def("start", start);
  module.def("stop", Runtime::stop);
  module.def("is_running", isRunning);
  module.def("device", [] {
    const Runtime runtime = Runtime::current();
    return runtime ? runtime.recorder->processState().device : -1;
  });
  module.def(
      "report_fault", [](const std::string& where, const Text& what) { reportFault(where, what); });
  module.def("causes", causes);
  module.def("has_faulted", hasFaulted);
  module.def("alarm_changes", whileRunning(alarmChanges));
  module.def("inject_fault", [](const std::string& thread) { injectFault(thread); });
  module.def("enter", whileRunning(enter));
  module.def("leave", whileRunning(leave));
  module.def("explain_error", whileRunning(explainError));
  module.def("hold_interrupt", Runtime::holdInterrupt);
  module.def("take_interrupt", [] { return jsonOf(Runtime::takeInterrupt()); });
  module.def("deflect_interrupt", Runtime::deflectInterrupt);
  module.def("latest_report", [] { return jsonOf(Runtime::latestIncident()); });
  module.def("thrown_report", [](const Text& message) { return jsonOf(thrownIncident(message)); });
  module.def("fence", whileRunning(fence));
  module.def("groups_not_vouched_for", whileRunning(groupsNotVouchedFor));
  module.def("status", whileRunning(status));
  bindWrappers(module);
  bindRankContext(module);
  bindReplicas(module);
  bindModel(module);
  bindSecrets(module);
  bindWorld(module);
  bindExits(module);
  bindSaves(module);
  bindBasic(module);
  bindDeclared(module);
  bindOffline(module);
  bindC10d(module);
}
