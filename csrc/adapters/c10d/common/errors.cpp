#include "adapters/c10d/common/errors.h"

#include <torch/csrc/Exceptions.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "core/base/text.h"
#include "core/deliver/hold.h"
#include "core/host/host.h"

namespace watchdog {
namespace {

PyObject* errorsModule = nullptr;
constexpr std::string_view kClosedByPeer = "Connection closed by peer";

// Torch translates a subclass of its own PyTorchError everywhere, autograd included.
class HangException : public torch::PyTorchError {
 public:
  HangException(const std::string& message, Cause cause, bool isBackendError)
      : PyTorchError(message), cause_(cause), isBackendError_(isBackendError) {}

  PyObject* python_type() override {
    // Late in Python's shut-down, the module is empty. Until then it keeps the classes.
    PyObject* classes = PyModule_GetDict(errorsModule);
    classes = isBackendError_ ? PyDict_GetItemString(classes, "AS_BACKEND_ERRORS") : classes;
    const std::string name(textsOf(cause_).errorClass);
    PyObject* found = classes != nullptr && PyDict_Check(classes)
                          ? PyDict_GetItemString(classes, name.c_str())
                          : nullptr;
    return found != nullptr ? found : PyExc_RuntimeError;
  }

 private:
  Cause cause_;
  bool isBackendError_;
};

// The failed lane that the calling thread waits on, or else any that the incident has failed.
std::shared_ptr<Lane> laneOf(Recorder& recorder, const Incident& incident, Ticket awaited) {
  std::shared_ptr<Lane> found;
  for (const auto& lane : recorder.lanes()) {
    if (std::ranges::count(incident.verdict.lanes, lane->info.id) > 0 &&
        (!found || lane->info.number == awaited.lane())) {
      found = lane;
    }
  }
  return found;
}

// The words of torch's error that handlers look for. `raised` is empty if our error came first.
std::string torchsWords(
    const Lane& lane, const Verdict& verdict, const std::string& raised, bool isFirstError) {
  const Op op = opNamed(verdict.report.op);
  const Millis timeout = lane.torchTimeoutOf(isTransfer(op));
  if (lane.has(Trait::OrderedByStream)) {
    // Only a blocking wait raises. In all other modes torch ends the process.
    const bool wouldRaise =
        c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
    return raised.empty() && wouldRaise
               ? cat("Watchdog caught collective operation timeout: the operation timed out after ",
                     timeout, " milliseconds")
               : raised;
  }
  const std::string timedOut =
      cat("Timed out waiting ", timeout, "ms for ", op == Op::Send ? "send" : "recv",
          " operation to complete");
  // Our clock starts a little after Gloo's, whose timeout may therefore have come first.
  constexpr Millis kClockLag = 500;
  const bool isNearTimeout = verdict.waited + kClockLag >= timeout;
  if (!raised.empty()) {
    return isNearTimeout ? cat(raised, ", or ", timedOut) : raised;
  }
  // In a larger collective, Gloo may be waiting for a third rank, and never hear of a death. A
  // rank that has crashed or finished may keep its connections for longer than the timeout.
  const bool hasOnePeer = isTransfer(op) || lane.members.size() == 2;
  if (verdict.report.cause == Cause::Lost && hasOnePeer && !isNearTimeout) {
    return std::string(kClosedByPeer);
  }
  // The first rank to time out closes its connections, and the others get that error. Where
  // several ranks fail together, a race decides which of them says what.
  const bool timesOutAlone = verdict.cutOffIn(lane.info.id).contains(lane.info.self) &&
                             verdict.scope == RankSet({lane.info.self}) &&
                             !isDeparture(verdict.report.cause);
  return timesOutAlone && isFirstError
             ? timedOut
             : cat(timedOut, ", or Application timeout caused pair closure, or ", kClosedByPeer);
}

std::exception_ptr errorOf(
    const std::shared_ptr<Incident>& incident, const std::string& more, bool isBackendError) {
  noteThrown(incident);
  const Report& report = incident->verdict.report;
  return std::make_exception_ptr(
      HangException(report.message + more, report.cause, isBackendError));
}

void awaitTurnToRaise(Recorder& recorder, Incident& incident, SiteId site) {
  std::optional<GilReleased> released;
  if (!incident.released) {
    released.emplace(); // Until then, on_hang needs the GIL.
  }
  beginRaise(recorder, incident, site);
}

} // namespace

void useErrorClasses(PyObject* module) {
  errorsModule = Py_NewRef(module);
}

std::exception_ptr raiseOf(
    Recorder& recorder,
    const std::shared_ptr<Incident>& incident,
    SiteId site,
    std::string_view torchsText) {
  // Without a site, this is a backend's thread that completes a future.
  const Ticket awaited{site != 0 ? recorder.thread().blockedOn.load() : 0};
  const auto lane = laneOf(recorder, *incident, awaited);
  const bool isFirstError = awaited || site == 0 || !incident->raised;
  awaitTurnToRaise(recorder, *incident, site);
  const std::string raised = printable(torchsText, 4000);
  const std::string text =
      lane ? torchsWords(*lane, incident->verdict, raised, isFirstError) : raised;
  return errorOf(
      incident, text.empty() ? "" : "\nTorch's error: " + text,
      lane && lane->has(Trait::OrderedByStream));
}

std::string torchsTextForInterrupt(Recorder& recorder, const Incident& incident) {
  const auto lane = laneOf(recorder, incident, {});
  return lane && lane->has(Trait::DeadlineCanBeCaught)
             ? cat("\nTorch's error at the next call: ", kClosedByPeer)
             : "";
}

void refuseInQuarantine(Recorder* recorder, std::string_view refused) {
  const auto incident = processHost().quarantine.incident();
  if (!incident) {
    return;
  }
  if (recorder != nullptr) {
    awaitTurnToRaise(*recorder, *incident, processHost().currentSite(recorder->sites));
  }
  std::rethrow_exception(errorOf(incident, '\n' + wordRefusal(refused), false));
}

std::string textOf(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& torchError) {
    return torchError.what_without_backtrace();
  } catch (const std::exception& other) {
    return other.what();
  } catch (...) {
    return "unknown error";
  }
}

} // namespace watchdog
