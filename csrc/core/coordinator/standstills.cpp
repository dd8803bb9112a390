#include "core/coordinator/standstills.h"

#include "core/diagnose/follow_up.h"
#include "core/wording/explain.h"

namespace watchdog {
namespace {

std::optional<Finding> findStandstill(const Job& job) {
  Finding finding{.cause = Cause::Stalled, .variant = Variant::Standstill};
  bool hasStopped = false;
  bool mayBeAtWork = false;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    const Member& member = job[rank];
    const Motion motion = member.snapshot.standstill.motion;
    if (member.presence == Presence::Unknown || member.presence == Presence::Dead) {
      mayBeAtWork = true;
      continue;
    }
    // A process in several communicators is judged only by the coordinator of its main one.
    if (motion == Motion::Busy || !member.snapshot.isHome) {
      return std::nullopt;
    }
    mayBeAtWork |= motion == Motion::Quiet;
    hasStopped |= motion != Motion::Quiet && motion != Motion::Blocked;
    if (motion != Motion::Quiet) {
      finding.suspects.push_back(rank);
    }
    finding.involve({rank}, motion != Motion::Quiet ? Role::Missing : Role::Bystander);
  }
  const bool areAllBlocked = !mayBeAtWork && !finding.suspects.empty();
  return hasStopped || areAllBlocked ? std::optional(std::move(finding)) : std::nullopt;
}

} // namespace

void Standstills::tick(bool isWarningOpen, Millis now) {
  if (now < nextCheck_) {
    return;
  }
  nextCheck_ = now + heartbeatOf(roster_.worldSize());
  const Job& job = roster_.job();
  if (state_ != State::Warned) {
    state_ = !isWarningOpen && findStandstill(job) ? State::Suspected : State::Moving;
    return;
  }
  const Standstill& own = job[suspect_].snapshot.standstill;
  if (own.work != warnedOf_.work && job[suspect_].isActive()) {
    state_ = State::Moving;
    log_.announce(
        {.text = log_.inWorld("the standstill has ended, and the job goes on"),
         .event = Event::Resolved,
         .posts = true,
         .report = std::exchange(report_, {})});
  } else if (own.motion == Motion::CannotExit && warnedOf_.motion != Motion::CannotExit) {
    state_ = State::Moving;
  }
}

void Standstills::addTo(Inquiry& inquiry) {
  if (state_ != State::Suspected) {
    return;
  }
  state_ = State::Asked;
  inquiry.depth = Depth::Activity;
  inquiry.hostReaders = oneRankOfEachHost(roster_.job());
  if (const auto finding = findStandstill(roster_.job()); finding && inquiry.witnesses.empty()) {
    inquiry.witnesses = RankSet({finding->suspects.front()});
  }
}

void Standstills::conclude() {
  if (state_ != State::Asked) {
    return;
  }
  const std::optional<Finding> finding = findStandstill(roster_.job());
  state_ = finding ? State::Warned : State::Moving;
  if (finding) {
    suspect_ = finding->suspects.front();
    warnedOf_ = roster_.job()[suspect_].snapshot.standstill;
    report_ = explain(roster_.job(), *finding);
    report_.unixTime = std::time(nullptr);
    log_.announce(
        {.text = report_.message, .event = Event::Warning, .posts = true, .report = report_});
  }
}

} // namespace watchdog
