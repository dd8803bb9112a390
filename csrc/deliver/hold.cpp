#include "deliver/hold.h"

#include "base/errand.h"

namespace watchdog {

std::shared_ptr<Incident> awaitCause(
    Recorder& recorder,
    Lane& lane,
    Ticket ticket,
    const Signature& call,
    const std::string& error) {
  std::shared_ptr<Incident> incident = lane.failureOf(call);
  if (incident || !recorder.raises || lane.members.empty() || lane.passesErrors || lane.closed) {
    return incident;
  }
  // The verdict on a call that was refused fails no lane, because the job may try again.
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
  // Every call queued behind this one fails too, and they must not each wait in turn.
  lane.passesErrors = lane.passesErrors || !incident;
  return incident;
}

void beginRaise(const Recorder& recorder, Incident& incident, SiteId site) {
  pollUntil(
      incident.verdict.releaseWithin + 1000, [&] { return incident.released || !recorder.active; });
  incident.noteRaise(site);
}

} // namespace watchdog
