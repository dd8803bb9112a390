#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "core/base/detached.h"
#include "core/base/text.h"
#include "core/deliver/output.h"
#include "core/deliver/retire.h"
#include "core/deliver/trace_dump.h"
#include "core/host/host.h"
#include "core/monitor/closing.h"
#include "python/bindings.h"

namespace watchdog {
namespace {

void tellLauncher() {
  if (const auto incident = Runtime::latestIncident(); incident && incident->raised) {
    const GilReleased released;
    runBounded("watchdog-exit", kExitStepTime, [incident] {
      writeLauncherError(launcherErrorOf(*incident));
    });
  }
}

template <typename Change>
void announce(const Change& change) {
  if (const Runtime runtime = Runtime::current()) {
    const GilReleased released;
    runtime.monitor->flush(change);
  }
}

// Finds a HangError's incident by its text, which is all that torch keeps through a Future.
uint64_t incidentBehind(const std::string& text) {
  std::vector<std::shared_ptr<Incident>> incidents{Runtime::latestIncident()};
  if (const Runtime runtime = Runtime::current()) {
    for (const auto& lane : runtime.recorder->lanes()) {
      incidents.push_back(lane->collectiveFailure());
    }
  }
  std::erase(incidents, nullptr);
  for (const auto& incident : incidents) {
    const Report& report = incident->verdict.report;
    if (contains(text, report.message.substr(0, report.message.find('\n')))) {
      return report.incident;
    }
  }
  return 0;
}

Crash printableCrash(const Crash& given) {
  return {
      printable(given.type, 100), printable(given.text, 600), given.stack,
      incidentBehind(given.text)};
}

void noteUnwinding(const Runtime& runtime, const Crash& given) {
  const Crash crash = printableCrash(given);
  runtime.recorder->update([&](auto& processState) {
    processState.crash = processState.life == Life::Crashed ? processState.crash : crash;
  });
}

void noteCrash(const Crash& given) {
  tellLauncher();
  const Crash crash = printableCrash(given);
  bool isNews = false;
  announce([&](auto& processState) {
    isNews = processState.life != Life::Crashed;
    processState.crash = processState.life == Life::Crashed ? processState.crash : crash;
    processState.life = Life::Crashed;
  });
  if (const Runtime runtime = Runtime::current()) {
    const GilReleased released;
    runtime.monitor->awaitRescues(isNews ? kTimeToBeMissed : 0);
    // A crashed rank gets no more errors of ours, so its other threads need torch's timeouts back.
    for (const auto& lane : runtime.recorder->lanes()) {
      lane->standDown();
    }
  }
}

void noteExiting() {
  announce([](auto& processState) {
    processState.life = processState.life == Life::Running ? Life::Exiting : processState.life;
  });
}

// Returns the latest verdict's message, its short form, and whether this is the one rank on its
// host that prints the whole message.
std::optional<std::tuple<pybind11::bytes, pybind11::bytes, bool>> formsOfVerdict() {
  const auto incident = Runtime::latestIncident();
  if (!incident) {
    return std::nullopt;
  }
  return {{incident->verdict.report.message, incident->shortForm, incident->printsWhole}};
}

// Returns true at most once for a verdict, and only on the rank that prints it for its host.
bool takeTurnToPrint() {
  const auto incident = Runtime::latestIncident();
  return incident && incident->takeTurnToPrint();
}

// Turns exit code 0 into kExitCode. Python has chosen its code before it runs its exit hooks, so
// only a C exit handler can still change it.
void failAtExit() {
  const auto incident = Runtime::latestIncident();
  const GilReleased released;
  runBounded("watchdog-exit", kExitStepTime, [incident] {
    if (incident) {
      printError(*incident);
    }
    writeToStderr(cat("watchdog: the script has ended, so exit code 0 becomes ", kExitCode, '\n'));
  });
  static const pid_t failedProcess = getpid(); // An exit hook may fork a child.
  const auto replaceSuccess = [](int code, void* /*unused*/) {
    if (code == 0 && getpid() == failedProcess) {
      std::fflush(nullptr);
      _exit(kExitCode);
    }
  };
  on_exit(replaceSuccess, nullptr);
}

void prepareToExit() {
  if (const Runtime runtime = Runtime::current()) {
    const GilReleased released;
    runtime.monitor->awaitRescues(0);
    auto lanes = runtime.recorder->lanes();
    // A destroyed NCCL group stays listed, as exit would tear down libraries under its abort.
    std::erase_if(lanes, [](const auto& lane) {
      return lane->closed && lane->hasFailed() && lane->has(Trait::CanReleaseWaiter);
    });
    retire(lanes);
  }
  {
    const GilReleased released;
    awaitTraceDumps([](uint64_t thread) {
      const PyGILState_STATE gil = PyGILState_Ensure();
      PyThreadState_SetAsyncExc(thread, PyExc_SystemExit);
      PyGILState_Release(gil);
    });
  }
  closeHost();
}

} // namespace

void bindExits(pybind11::module_& module) {
  module.def("note_crash", noteCrash);
  module.def("note_unwinding", whileRunning(noteUnwinding));
  module.def("note_exiting", noteExiting);
  module.def("compare_last_calls", compareLastCalls);
  module.def("fail_at_exit", failAtExit);
  module.def("forms_of_verdict", formsOfVerdict);
  module.def("take_turn_to_print", takeTurnToPrint);
  module.def("prepare_to_exit", prepareToExit);
}

} // namespace watchdog
