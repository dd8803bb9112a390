#include "core/deliver/hold.h"

#include <algorithm>
#include <deque>

#include "core/base/detached.h"
#include "core/deliver/output.h"
#include "core/host/host.h"

namespace watchdog {
namespace {

struct Thrown {
  static constexpr size_t kMost = 16;
  std::mutex mutex; // No other lock is taken under this one.
  std::deque<std::shared_ptr<Incident>> incidents;
};

Thrown& thrown() {
  static auto* const instance = new Thrown;
  return *instance;
}

bool isMonitorGone(const Recorder& recorder) {
  return !recorder.active || steadyMillis() - recorder.monitorSeenAt >= kMonitorGoneAfter;
}

} // namespace

void awaitNote(Recorder& recorder, const std::function<void()>& showError) {
  const Recorder::ProcessState processState = recorder.processState();
  if (!processState.settings.raises && processState.life == Life::Running) {
    showError();
    recorder.wakeMonitor();
    pollUntil(kNotingTime, [&] { return recorder.hasJustNotedFault() || !recorder.active; });
  }
}

std::shared_ptr<Incident> awaitCause(
    Recorder& recorder,
    Lane& lane,
    Ticket ticket,
    const Signature& call,
    const std::string& error) {
  std::shared_ptr<Incident> incident = lane.failureOf(call);
  if (incident || !lane.canFail() || lane.passesErrors || lane.closed) {
    return incident;
  }
  if (!recorder.raises) {
    if (!recorder.thread().waitIsTimed && !lane.hasHeldErrorToWarn.exchange(true)) {
      awaitNote(recorder, [&] { lane.setError(ticket, error); });
      lane.clearError(ticket);
    }
    return nullptr;
  }
  // The verdict on a call that the backend refused fails no group, because the job may try again. A
  // new verdict without groups therefore counts as the cause too.
  const auto earlier = recorder.incidentInScope();
  const auto cause = [&] {
    const auto failure = lane.failureOf(call);
    const auto latest = recorder.incidentInScope();
    return failure || latest == earlier || !latest->verdict.lanes.empty() ? failure : latest;
  };
  lane.setError(ticket, error);
  recorder.wakeMonitor();
  pollUntil(kCausePatience, [&] { return (incident = cause()) || !recorder.active; });
  lane.clearError(ticket);
  // If no cause was found, later errors are raised at once, or each queued call would wait in turn.
  lane.passesErrors = lane.passesErrors || !incident;
  return incident;
}

void awaitMissedVerdict(Recorder& recorder) {
  const auto isInTouch = [&] {
    return steadyMillis() - recorder.caughtUpAt < kOutOfTouchAfter || !recorder.active;
  };
  if (isInTouch()) {
    return;
  }
  const GilReleased released;
  const bool hasCaughtUp = pollUntil(kMonitorGoneAfter, [&] {
    recorder.wakeMonitor();
    return isInTouch();
  });
  if (!hasCaughtUp) {
    // Later reads and saves skip this wait, since the monitor may be blocked for good.
    recorder.caughtUpAt = kNever;
  } else if (const auto incident = processHost().quarantine.incident()) {
    // Once the ranks are released, saves are refused and the error is ready to be raised.
    awaitRelease(recorder, *incident);
  }
}

void awaitRelease(const Recorder& recorder, const Incident& incident) {
  pollUntil(incident.verdict.releaseWithin + kCallerReleaseMargin, [&] {
    return incident.released || !recorder.active;
  });
  // A checkpoint can put off the release further, so we keep waiting while the monitor is alive.
  pollUntil(kNever, [&] { return incident.released || isMonitorGone(recorder); });
}

void awaitExit(const Recorder& recorder, Incident& incident) {
  const GilReleased released;
  pollUntil(kNever, [&] { return incident.closed || isMonitorGone(recorder); });
  exitWithReport(incident, incident.exitReason.load());
}

void beginRaise(Recorder& recorder, Incident& incident, SiteId site) {
  awaitRelease(recorder, incident);
  processHost().quarantine.begin(incident);
  // An error in a future or in autograd is raised again by whoever waits for those.
  incident.noteRaise(
      site, site == 0 || recorder.thread().isAutograd ||
                recorder.thread().ident == processHost().mainThread());
  if (incident.exitReason != nullptr) {
    awaitExit(recorder, incident);
  }
}

void noteThrown(const std::shared_ptr<Incident>& incident) {
  auto& [mutex, incidents] = thrown();
  const std::lock_guard lock(mutex);
  std::erase(incidents, incident);
  incidents.push_front(incident);
  incidents.resize(std::min(incidents.size(), Thrown::kMost));
}

std::shared_ptr<Incident> thrownIncident(std::string_view message) {
  auto& [mutex, incidents] = thrown();
  const std::lock_guard lock(mutex);
  const auto found = std::find_if(incidents.begin(), incidents.end(), [&](const auto& each) {
    return message.starts_with(each->verdict.report.message);
  });
  return found != incidents.end() ? *found : nullptr;
}

} // namespace watchdog
