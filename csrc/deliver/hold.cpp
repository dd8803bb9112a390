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
  lane.setError(ticket, error);
  recorder.wakeMonitor();
  pollUntil(kCausePatience, [&] { return (incident = lane.failureOf(call)) || !recorder.active; });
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
