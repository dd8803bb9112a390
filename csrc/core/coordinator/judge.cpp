#include "core/coordinator/judge.h"

#include "core/causes/causes.h"
#include "core/wording/explain.h"

namespace watchdog {

std::optional<Finding> Judge::diagnoseJob(Millis now) {
  pacing_.onDiagnosed(now);
  roster_.setMismatchesTold(digests_.warnedUpTo(now));
  Diagnosis diagnosis = diagnose(roster_.job());
  for (const auto& [rank, id, granted] : diagnosis.extended) {
    // A wait whose timeout was restarted a moment ago is not worth another message to its rank.
    const Wait* wait = roster_.job()[rank].snapshot.wait(id);
    if (wait->counted >= std::min(wait->limit / 8, pulseOf(roster_.worldSize()))) {
      roster_.send(rank, ExtendDeadline{id, granted});
    }
  }
  tracer_.lookForCycles(diagnosis.crossings, now);
  return std::move(diagnosis.finding);
}

Urgency Judge::urgencyOf(const Finding& finding) const {
  const auto raises = [&](Rank rank) { return roster_.job()[rank].snapshot.raises; };
  return std::ranges::any_of(finding.scope, raises) && !finding.canOnlyWarn(roster_.job())
             ? finding.urgency
             : std::min(finding.urgency, Urgency::Warning);
}

// A mismatch waits briefly for members that have not made their call yet, to report them too.
bool Judge::awaitsMembers(const Finding& finding, Millis now) {
  if (!finding.awaitsMembers) {
    return false;
  }
  const Millis waited = now - mismatchSince_.try_emplace(finding.key, now).first->second;
  if (waited < kWaitForMembers) {
    pacing_.inquireAgainAt(now + inquiryGapsOf(roster_.worldSize()).first + (waited / 4));
  }
  return waited < kWaitForMembers;
}

// Restarts the timeouts of the finding's waits if the suspect has been `granted` longer, by a
// section or a debugger in another communicator. Returns whether it did, so no rank raises yet.
bool Judge::extendDeadlines(const Finding& finding, Millis granted) {
  const Wait* trigger = finding.trigger.wait;
  if (trigger == nullptr || granted <= trigger->limit || !trigger->error.empty()) {
    return false;
  }
  for (const Involved& each : finding.involved) {
    if (each.wait != nullptr && each.wait->limit < granted) {
      roster_.send(each.rank, ExtendDeadline{each.wait->id, granted == kNever ? 0 : granted});
    }
  }
  return true;
}

void Judge::pronounce(const Finding& finding, const Report* traced, Millis now) {
  if (urgencyOf(finding) >= Urgency::Due) {
    verdicts_.issue(finding, traced, now);
    warnings_.end(now);
  } else if (warnings_.isDue(finding, now)) {
    warnings_.warn(finding, traced != nullptr ? *traced : explain(roster_.job(), finding), now);
  }
}

void Judge::act(const Finding& finding, Millis now) {
  if (awaitsMembers(finding, now)) {
    return;
  }
  const bool raises = urgencyOf(finding) >= Urgency::Due;
  if (raises || (finding.urgency != Urgency::Suspicion && warnings_.isDue(finding, now))) {
    const Report* traced = nullptr;
    if (const auto crossing = crossingOf(roster_.job(), finding)) {
      const TraceResult* result = tracer_.follow(finding, *crossing, now);
      if (result == nullptr) {
        pacing_.inquireAgainAt(now + kTracePatience);
        return;
      }
      if (raises && extendDeadlines(finding, result->granted)) {
        return;
      }
      traced = result->end != TraceResult::End::Unknown ? &result->report : nullptr;
    }
    pronounce(finding, traced, now);
  }
  if (raises) {
    pacing_.onVerdict(now);
  }
  if (finding.cause == Cause::Mismatch) {
    if (const auto focus = finding.focus(); focus && !raises) {
      digests_.mute(*focus, now);
      warnings_.tellSuccessorsOf(*focus);
    }
    digests_.ignore(finding.stuck.lane);
  }
  mismatchSince_.erase(finding.key);
}

void Judge::actOnCycle(const Tracer::Cycle& cycle, Millis now) {
  if (auto finding = traceWait(roster_.job(), cycle.crossing.waiter, cycle.crossing.wait)) {
    finding->cause = Cause::Deadlock;
    finding->key = cycle.result.lowestCrossing;
    finding->urgency =
        cycle.result.end == TraceResult::End::ProvedCycle ? Urgency::Proof : Urgency::Warning;
    pronounce(*finding, &cycle.result.report, now);
  }
}

} // namespace watchdog
