#include "core/coordinator/coordinator.h"

namespace watchdog {

void Coordinator::onJoined(PeerId peer, Millis now) {
  const Rank rank = roster.onHeard(peer, now);
  if (rank != kNoRank) {
    // The rank must learn at once who takes over from us, in case we die before the next heartbeat.
    roster.send(rank, succession.pulse());
    verdicts.onJoined(rank, now);
    inquirer_.onJoined(rank, now);
    tally_.onJoined(rank);
  }
}

void Coordinator::onMessage(PeerId peer, Message message, Millis now) {
  const Rank rank = roster.onHeard(peer, now);
  if (rank == kNoRank) {
    return;
  }
  if (auto* status = std::get_if<Status>(&message)) {
    onStatus(rank, std::move(*status), now);
  } else if (const auto* step = std::get_if<VerdictStep>(&message)) {
    verdicts.onStep(rank, *step, now);
  } else if (const auto* verdict = std::get_if<Verdict>(&message)) {
    verdicts.resume(*verdict, now);
  } else if (auto* vote = std::get_if<Vote>(&message)) {
    tally_.onVote(rank, std::move(*vote), now);
  } else if (auto* ruling = std::get_if<Ruling>(&message)) {
    tally_.adopt(std::move(*ruling));
  } else if (const auto* query = std::get_if<Query>(&message)) {
    statusRequests_.onQuery(rank, *query);
  } else if (auto* timeline = std::get_if<Timeline>(&message)) {
    clockLags_.correct(rank, *timeline);
    slowdowns_.onTimeline(rank, std::move(*timeline));
  } else if (auto* trace = std::get_if<Trace>(&message)) {
    tracer_.onTrace(rank, std::move(*trace), now);
  } else if (auto* result = std::get_if<TraceResult>(&message)) {
    if (tracer_.onResult(std::move(*result), now)) {
      pacing_.hurry(now);
    }
  } else if (auto* relay = std::get_if<Relay>(&message)) {
    relays_.onRelay(rank, std::move(*relay));
    // A relayed hang is issued at once, as later heartbeats omit the failed waits.
    issueRelayed(now);
  } else if (auto* handover = std::get_if<Handover>(&message)) {
    for (Warned& warning : handover->warning) {
      warnings.merge(std::move(warning), now);
    }
  }
}

void Coordinator::onStatus(Rank rank, Status&& status, Millis now) {
  for (const Digest& digest : status.digests) {
    if (const LaneState* lane = status.snapshot.lane(digest.lane);
        lane != nullptr && !lane->failed) {
      if (const auto lead = digests_.add(rank, digest, lane->members.size())) {
        orderCheck_.follow(*lead, lane->members, inquirer_.newId(), now);
      }
    }
  }
  // A large job's round trips are not measured, as its messages lie unread for up to a tick.
  if (!isLarge(roster.worldSize())) {
    clockLags_.onStatus(rank, status, steadyMicros());
  }
  if (status.snapshot.timeline.isSet()) {
    clockLags_.correct(rank, status.snapshot.timeline.edit());
  }
  orderCheck_.onStatus(rank, status, now);
  fences_.onStatus(rank, status.snapshot, now);
  lastCalls_.onStatus(rank, status, now);
  verdicts.onStatus(rank, status, now);
  pacing_.onStatus(status, now);
  inquirer_.onStatus(rank, std::move(status));
}

void Coordinator::tick(Millis now) {
  if (roster.tick(now)) {
    pacing_.note(roster.hasAbsentees() ? Pacing::News::Alarming : Pacing::News::Routine);
  }
  succession.tick(now);
  verdicts.tick(now);
  orderCheck_.tick(now);
  issueRelayed(now);
  inquirer_.tick(now);
  if (tally_.tick(inquirer_.isIdle() && !verdicts.isSpreading(), now)) {
    verdicts.forget();
  }
  if (inquirer_.state() == Inquirer::State::Answered) {
    concludeInquiry(now);
  } else if (inquirer_.isIdle() && !verdicts.isSpreading() && !roster.isSettling(now)) {
    if (const auto cycle = tracer_.takeCycle()) {
      judge_.actOnCycle(*cycle, now);
      return;
    }
    warnings.tick(now);
    log.tick(now);
    slowdowns_.tick(now);
    standstills_.tick(warnings.isOpen(), now);
    digests_.unmute(now);
    beginInquiryIfDue(now);
  }
}

void Coordinator::beginInquiryIfDue(Millis now) {
  const bool hasLeads = digests_.hasLeads() && pacing_.mayInquire(now);
  // If the ranks' hashes of their calls differ, the stored snapshots may already show why.
  if (hasLeads ? pacing_.hasNews() : pacing_.isDiagnosisDue(now)) {
    const std::optional<Finding> finding = judge_.diagnoseJob(now);
    if (finding && judge_.isWorthAnInquiry(*finding, now)) {
      if (pacing_.mayInquire(now)) {
        beginInquiry(&*finding, 0, now);
        return;
      }
      pacing_.onInquiryHeldBack(now);
    }
  }
  if (tracer_.needsInquiry()) {
    const auto likely = tracer_.guessNext(); // The likely suspects must send their stacks.
    beginInquiry(likely ? &*likely : nullptr, 0, now);
  } else if (
      hasLeads || !statusRequests_.isEmpty() || standstills_.needsInquiry() ||
      slowdowns_.needsInquiry() || fences_.needsInquiry(now) || lastCalls_.needsInquiry(now)) {
    beginInquiry(nullptr, 0, now);
  }
}

// One request for fresh snapshots from all ranks serves every part that needs them.
void Coordinator::beginInquiry(const Finding* suspicion, int repeats, Millis now) {
  Inquiry inquiry = inquirer_.draft(suspicion);
  digests_.addTo(inquiry);
  fences_.addTo(inquiry);
  lastCalls_.addTo(inquiry);
  statusRequests_.addTo(inquiry);
  standstills_.addTo(inquiry);
  tracer_.addTo(inquiry);
  slowdowns_.addTo(inquiry);
  inquirer_.begin({std::move(inquiry), suspicion != nullptr ? suspicion->key : 0, repeats}, now);
}

void Coordinator::concludeInquiry(Millis now) {
  constexpr int kMostRepeats = 3;
  Inquirer::Round round = inquirer_.finish();
  const std::optional<Finding> found = judge_.diagnoseJob(now);
  const Finding* finding = found ? &*found : nullptr;
  statusRequests_.answer(finding);
  standstills_.conclude();
  tracer_.serveAsked(now);
  slowdowns_.announce();
  const bool isConfirmed = found && round.confirms(*found);
  if (isConfirmed) {
    judge_.act(*found, now);
  }
  const bool isOpen = found && judge_.isWorthAnInquiry(*found, now);
  const bool isMismatch = found && found->cause == Cause::Mismatch;
  digests_.settleLeads(isMismatch && judge_.isWorthAnInquiry(*found, 0) ? finding : nullptr);
  fences_.settle(isMismatch && judge_.urgencyOf(*found) == Urgency::Proof, round.hasNewcomer, now);
  log.checkReplicas(); // A rank that is about to leave may have just sent a checksum.
  lastCalls_.settle((isMismatch && isOpen) || digests_.hasLeads(), now);
  if (isOpen && !isConfirmed && round.repeats < kMostRepeats) {
    beginInquiry(finding, round.repeats + 1, now);
    return;
  }
  if (round.suspectedKey != 0 && !verdicts.isSpreading()) {
    pacing_.onFruitlessInquiry(now);
  }
  if (inquirer_.applyHeldBack(round)) {
    pacing_.note(Pacing::News::Routine);
  }
}

// Issues the verdicts that come from other communicators. Any verdict that is spreading ends the
// open inquiry, whose answers show the job as it was before.
void Coordinator::issueRelayed(Millis now) {
  relays_.issue(now);
  if (verdicts.isSpreading() && !inquirer_.isIdle()) {
    inquirer_.abandon();
    tracer_.abandonAsked();
    pacing_.note(Pacing::News::Routine);
  }
}

void Coordinator::inherit(Handover handover, Millis now) {
  for (const Focus& mismatch : handover.warnedOf) {
    digests_.mute(mismatch, now);
  }
  for (Warned& warning : handover.warning) {
    warnings.inherit(std::move(warning), now);
  }
  if (handover.hasWarnedOfReplicas) {
    log.ignoreReplicas();
  }
  slowdowns_.noteTold(handover.slowdownsTold);
  roster.inherit(std::move(handover));
}

bool Coordinator::canLeave(Millis now) {
  warnings.tick(now);
  log.finish(now);
  return !roster.hasNews() && !roster.isSettling(now) && !isBusy();
}

bool Coordinator::isCalm() const {
  return !pacing_.hasNews() && !roster.hasAbsentees() && !roster.hasNews() &&
         !digests_.hasLeads() && !isLarge(roster.worldSize());
}

bool Coordinator::isBusy() const {
  return !inquirer_.isIdle() || verdicts.isSpreading() || !fences_.isEmpty() ||
         !lastCalls_.isEmpty() || !statusRequests_.isEmpty() || !relays_.isEmpty() ||
         tracer_.needsInquiry();
}

} // namespace watchdog
