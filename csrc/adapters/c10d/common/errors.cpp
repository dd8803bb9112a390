#include "adapters/c10d/common/errors.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "adapters/c10d/common/backend_lane.h"
#include "adapters/c10d/common/torch_private.h"
#include "core/base/text.h"
#include "core/deliver/hold.h"
#include "core/host/host.h"

namespace watchdog {
namespace {

FindErrorClass findErrorClass = nullptr;
constexpr std::string_view kClosedByPeer = "Connection closed by peer";

// Python gets this exception as a HangError. It derives from torch's PyTorchError, which torch
// turns into a Python exception everywhere, even in autograd.
class HangException : public torch_private::PythonError {
 public:
  HangException(const std::string& message, Cause cause, bool isBackendError)
      : torch_private::PythonError(message), cause_(cause), isBackendError_(isBackendError) {}

  PythonObject python_type() override {
    return findErrorClass(std::string(textsOf(cause_).errorClass), isBackendError_);
  }

 private:
  Cause cause_;
  bool isBackendError_;
};

// Returns the error text that torch would give for this hang, since a job's handlers may match on
// it. `raised` is the text that torch did raise, or "" if our error came first.
std::string torchsWords(
    const BackendLane& lane, const Verdict& verdict, const std::string& raised, bool isFirstError) {
  const Op op = opNamed(verdict.report.op);
  const Millis timeout = lane.torchTimeoutOf(isTransfer(op));
  if (lane.has(Trait::OrderedByStream)) {
    // On NCCL, torch raises a timeout only under a blocking wait. Otherwise it ends the process.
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
  const bool isNearTimeout = verdict.waited + kClockLag >= timeout;
  // A verdict has no speaker (the rank that prints it) if it repeats an earlier report. Such a
  // repeat means that a rank has left since.
  const bool hasLeft = isDeparture(verdict.report.cause) || verdict.speaker == kNoRank;
  if (!raised.empty()) {
    const bool isEcho = contains(raised, "pair closure"); // An earlier call has timed out.
    return cat(
        raised, isNearTimeout || isEcho ? ", or " + timedOut : "",
        (hasLeft || isEcho) && !contains(raised, "by peer") ? cat(", or ", kClosedByPeer) : "");
  }
  // In a larger collective, Gloo may be waiting for a third rank, and never hear of a death. A
  // rank that has crashed or finished may keep its connections for longer than the timeout.
  const bool hasOnePeer = isTransfer(op) || lane.members.size() == 2;
  if (verdict.report.cause == Cause::Lost && hasOnePeer && !isNearTimeout) {
    return std::string(kClosedByPeer);
  }
  // A rank that was enabled late, or lacks a peer's state, cannot tell if it alone has timed out.
  const bool seesAll =
      !lane.recorder->processState().late &&
      std::ranges::count(verdict.report.summaries, RankState::Unknown, &RankSummary::state) == 0;
  // The first rank to time out closes its connections, and the others see them close. If several
  // ranks fail together, a race decides which gets which error, so the text then names them all.
  const bool timesOutAlone = seesAll && verdict.cutOffIn(lane.info.id).contains(lane.info.self) &&
                             verdict.scope == RankSet({lane.info.self}) && !hasLeft;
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
    released.emplace(); // The GIL is released while we wait, because on_hang needs it.
  }
  beginRaise(recorder, incident, site);
}

} // namespace

void useErrorClasses(FindErrorClass find) {
  findErrorClass = find;
}

std::exception_ptr raiseOf(
    const BackendLane& lane,
    const std::shared_ptr<Incident>& incident,
    SiteId site,
    std::string_view torchsText) {
  Recorder& recorder = *lane.recorder;
  // `site` is 0 on a backend's own thread, which has no Python stack and is completing a future.
  const bool isFirstError = site == 0 || recorder.thread().blockedOn != 0 || !incident->raised;
  awaitTurnToRaise(recorder, *incident, site);
  const std::string text =
      torchsWords(lane, incident->verdict, printable(torchsText, 4000), isFirstError);
  return errorOf(
      incident, text.empty() ? "" : "\nTorch's error: " + text, lane.has(Trait::OrderedByStream));
}

std::string torchsTextForInterrupt(const Recorder& recorder, const Incident& incident) {
  const auto wouldRaise = [&](const auto& lane) {
    return lane->has(Trait::DeadlineCanBeCaught) &&
           std::ranges::count(incident.verdict.lanes, lane->info.id) > 0;
  };
  return std::ranges::any_of(recorder.lanes(), wouldRaise)
             ? cat("\nTorch's error at the next call: ", kClosedByPeer)
             : "";
}

void refuseInQuarantine(Recorder* recorder, std::string_view refused) {
  if (recorder != nullptr) {
    awaitMissedVerdict(*recorder);
  }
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
