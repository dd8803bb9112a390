#include "core/coordinator/warnings.h"

#include "core/base/process.h"
#include "core/base/text.h"
#include "core/wording/explain.h"

namespace watchdog {

// Under action="warn", each cause that would have raised is announced once as a verdict.
bool Warnings::isNewVerdict(const Finding& finding) const {
  return finding.urgency >= Urgency::Due && !finding.scope.empty() &&
         !finding.canOnlyWarn(roster_.job()) &&
         !(open_ && std::ranges::count(open_->verdicts, finding.cause) > 0);
}

bool Warnings::isDue(const Finding& finding, Millis now) const {
  const bool proof = finding.urgency == Urgency::Proof;
  if (open_ && (open_->wait != 0 || open_->key == finding.key)) {
    return now >= open_->next || (proof && !open_->proof) || isNewVerdict(finding);
  }
  // Some findings are warned of at once, without waiting for warn_after. Those may come at every
  // step, so they are spaced out. The DigestBoard does that for mismatched collectives.
  const bool isSpacedOut = finding.cause == Cause::Mismatch && finding.focus();
  const auto early = earlyWarnings_.find(finding.cause);
  return finding.trigger.wait != nullptr || isSpacedOut || early == earlyWarnings_.end() ||
         early->second.isDue(now);
}

// Opens a warning or renews the open one. It may be repeated once the wait has doubled in length.
void Warnings::renew(const Finding& finding, Millis now) {
  const Involved& about = finding.trigger.wait != nullptr ? finding.trigger : finding.stuck;
  const Millis age = about.wait != nullptr ? about.wait->age : 0;
  const Millis warnAfter = roster_.job()[about.rank].snapshot.warnAfter;
  if (!open_ || (open_->wait == 0 && open_->key != finding.key)) {
    open_ = {.key = finding.key, .began = now - age};
  }
  if (open_->wait == 0) {
    open_->rank = about.rank;
    open_->failedWaits = roster_.job()[about.rank].snapshot.failedWaits;
    open_->wait = about.wait != nullptr ? about.wait->id : 0;
  }
  open_->hasFailed = open_->hasFailed || (about.wait != nullptr && !about.wait->error.empty());
  open_->proof = finding.urgency == Urgency::Proof;
  open_->next =
      now +
      std::max({now - open_->began, std::min(warnAfter, kDefaultWarnAfter), kShortestWarningGap});
  if (finding.trigger.wait == nullptr) {
    earlyWarnings_[finding.cause].postpone(now, kEarlyWarningGaps);
  }
}

void Warnings::warn(const Finding& finding, Report report, Millis now) {
  renew(finding, now);
  const bool isVerdict = isNewVerdict(finding);
  const Death& death = finding.death(roster_.job());
  report.unixTime = std::time(nullptr);
  if (isVerdict) {
    open_->verdicts.push_back(finding.cause);
    report.path = death.reportPath;
    const Member& writer = roster_.job()[roster_.logger()];
    addPath(writer.snapshot.reportDir, writer.identity.host, randomNumber(), report);
  }
  const bool wasPosted = open_->isPosted;
  open_->isPosted = wasPosted || roster_.poster() != kNoRank;
  log_.announce(
      {.text = report.message,
       .event = isVerdict ? Event::Verdict : Event::Warning,
       .logs = !isVerdict || death.reportPath.empty(),
       .posts = (isVerdict || !wasPosted) && !death.isPosted,
       .writes = isVerdict,
       .report = report});
  if (isVerdict) {
    roster_.broadcast(Notice{.event = Event::Verdict, .logs = false});
  }
  open_->report = std::move(report);
  tellSuccessors(now);
}

void Warnings::end(Millis now) {
  if (open_) {
    ended_ = std::exchange(open_, std::nullopt);
    ended_->hasEnded = true;
    ended_->report = {};
    tellSuccessors(now);
  }
}

Handover Warnings::handOver(Millis now) const {
  Handover handover;
  if (const auto& latest = open_ ? open_ : ended_) {
    Warned& sent = handover.warning.emplace_back(*latest);
    sent.began -= now;
    sent.next -= now;
  }
  return handover;
}

void Warnings::inherit(Warned warned, Millis now) {
  warned.began += now;
  warned.next += now;
  open_.reset();
  (warned.hasEnded ? ended_ : open_) = std::move(warned);
}

void Warnings::merge(Warned warned, Millis now) {
  if (open_ && !warned.hasEnded) {
    // Two coordinators that were cut off from each other warned of one trouble, so we merge them.
    open_->isPosted = open_->isPosted || warned.isPosted;
    if (open_->isSameAs(warned)) {
      open_->proof = open_->proof || warned.proof;
      open_->hasFailed = open_->hasFailed || warned.hasFailed;
      open_->next = std::max(open_->next, warned.next + now);
      for (const Cause cause : warned.verdicts) {
        if (std::ranges::count(open_->verdicts, cause) == 0) {
          open_->verdicts.push_back(cause);
        }
      }
    }
  } else if (open_ ? open_->isSameAs(warned) : !(ended_ && ended_->isSameAs(warned))) {
    inherit(std::move(warned), now);
  }
  tellSuccessors(now);
}

void Warnings::tellSuccessors(Millis now) {
  toldSuccessors_ = succession_.successors();
  if (open_ || ended_) {
    succession_.tell(handOver(now));
  }
}

void Warnings::tick(Millis now) {
  if (toldSuccessors_ != succession_.successors()) {
    tellSuccessors(now);
  }
  if (!open_ || open_->wait == 0) {
    return;
  }
  const Member& waiter = roster_.job()[open_->rank];
  const bool isJoining = waiter.presence == Presence::Unknown && roster_.isConnected(open_->rank) &&
                         waiter.snapshot.life != Life::Disabled;
  if (isJoining || waiter.presence == Presence::Silent ||
      (waiter.isActive() && waiter.snapshot.wait(open_->wait) != nullptr)) {
    return;
  }
  if (waiter.snapshot.life != Life::Crashed &&
      (waiter.presence == Presence::Live || waiter.snapshot.hasLeft())) {
    const bool hasFailed = open_->hasFailed || waiter.snapshot.failedWaits != open_->failedWaits;
    const std::string text =
        cat("the wait ended after ", duration(now - open_->began),
            hasFailed ? " with an error" : ", and the job goes on");
    log_.announce(
        {.text = log_.inWorld(text),
         .event = Event::Resolved,
         .posts = true,
         .report = std::move(open_->report)});
    end(now);
  }
  open_.reset(); // If the waiter is out of reach, another coordinator may yet see the end.
}

} // namespace watchdog
