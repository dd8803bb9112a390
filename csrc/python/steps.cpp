#include "python/steps.h"

#include "core/host/host.h"
#include "core/wording/explain.h"
#include "core/wording/skips.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace watchdog {
namespace {

// Python gets a ruling with its cause as JSON, its unequal fingerprints and its nonce. A verdict
// comes as its report, under Doomed if a skip can deal with it, and else under Split.
struct Outcome {
  Ruling::Kind kind = Ruling::Kind::None;
  std::string report;
  bool isVerdict = false;
  std::vector<uint64_t> unequal;
  uint64_t nonce = 0;
};

Outcome outcomeOf(Voter::Answer answer) {
  if (answer.verdict) {
    const auto kind = answer.isFinal ? Ruling::Kind::Split : Ruling::Kind::Doomed;
    return {kind, toJson(answer.verdict->verdict.report), true};
  }
  Ruling& ruling = answer.ruling;
  return {
      ruling.kind, ruling.cause.isSet() ? toJson(*ruling.cause) : "", false,
      std::move(ruling.unequal), ruling.nonce};
}

Voter& voterOf(const Runtime& runtime) {
  return runtime.monitor->delivery().voter;
}

Voter::Caller callerIn(const Runtime& runtime) {
  return {currentSite(runtime.recorder->sites), [] {
            const py::gil_scoped_acquire acquire;
            if (PyErr_CheckSignals() != 0) {
              throw py::error_already_set();
            }
          }};
}

std::optional<std::string> openStep(const Runtime& runtime, uint64_t round, Rank worldSize) {
  const Voter::Caller caller = callerIn(runtime);
  const GilReleased released;
  const auto incident = voterOf(runtime).open(round, worldSize, caller);
  return incident ? std::optional(toJson(incident->verdict.report)) : std::nullopt;
}

Outcome awaitStepCalls(const Runtime& runtime) {
  const Voter::Caller caller = callerIn(runtime);
  const GilReleased released;
  return outcomeOf(voterOf(runtime).awaitCalls(caller));
}

Outcome castVote(
    const Runtime& runtime,
    uint64_t round,
    Stance stance,
    const std::optional<Crash>& exception,
    std::vector<Fingerprint> fingerprints) {
  Vote vote{.round = round, .stance = stance, .fingerprints = std::move(fingerprints)};
  if (exception) {
    const Recorder::ProcessState process = runtime.recorder->processState();
    Report cause = causeOfException(process.rank, *exception);
    cause.jobId = process.settings.jobId;
    addPath("", "", 0, cause);
    vote.cause = std::move(cause);
  }
  const Voter::Caller caller = callerIn(runtime);
  const GilReleased released;
  return outcomeOf(voterOf(runtime).cast(std::move(vote), false, caller));
}

// Waits for the step's calls, and then votes to commit. All ranks must have the `facts` alike,
// whose ids count from 1. Returns nothing if the step is committed, which spares Python all
// conversions.
std::optional<Outcome> commitStep(uint64_t round, const std::vector<uint64_t>& facts, Rank ranks) {
  const Runtime runtime = Runtime::current();
  if (!runtime) {
    return Outcome{};
  }
  Vote vote{.round = round, .stance = Stance::Ready};
  for (const uint64_t fact : facts) {
    vote.fingerprints.push_back({vote.fingerprints.size() + 1, fact, ranks});
  }
  const Voter::Caller caller = callerIn(runtime);
  const GilReleased released;
  Voter::Answer answer = voterOf(runtime).awaitCalls(caller);
  if (answer.verdict || answer.ruling.kind != Ruling::Kind::None) {
    return outcomeOf(std::move(answer));
  }
  answer = voterOf(runtime).cast(std::move(vote), true, caller);
  if (answer.ruling.kind == Ruling::Kind::Commit) {
    return std::nullopt;
  }
  return outcomeOf(std::move(answer));
}

} // namespace

void bindSteps(py::module_& module) {
  bindModuleTree(module);
  py::enum_<Stance>(module, "Stance")
      .value("READY", Stance::Ready)
      .value("FAILED", Stance::Failed)
      .value("ABANDONED", Stance::Abandoned)
      .value("REPAIRED", Stance::Repaired);
  py::enum_<Ruling::Kind>(module, "Ruling")
      .value("NONE", Ruling::Kind::None)
      .value("DOOMED", Ruling::Kind::Doomed)
      .value("STOP", Ruling::Kind::Stop)
      .value("COMMIT", Ruling::Kind::Commit)
      .value("CHECK", Ruling::Kind::Check)
      .value("SKIP", Ruling::Kind::Skip)
      .value("RESUME", Ruling::Kind::Resume)
      .value("SPLIT", Ruling::Kind::Split);
  py::class_<Outcome>(module, "Outcome")
      .def_readonly("ruling", &Outcome::kind)
      .def_readonly("report", &Outcome::report)
      .def_readonly("is_verdict", &Outcome::isVerdict)
      .def_readonly("unequal", &Outcome::unequal)
      .def_readonly("nonce", &Outcome::nonce);
  module.def("open_step", whileRunning(openStep));
  module.def("await_step_calls", whileRunning(awaitStepCalls));
  module.def("commit_step", commitStep);
  module.def("cast_vote", whileRunning(castVote));
  module.def("close_step", whileRunning(+[](const Runtime& it) { voterOf(it).close(); }));
  module.def("was_step_interrupted", whileRunning(+[](const Runtime& it) {
               return voterOf(it).wasInterrupted();
             }));
  module.def("group_beyond_repair", whileRunning(+[](const Runtime& it) {
               return voterOf(it).beyondRepair();
             }));
}

} // namespace watchdog
