#include "exchange/verdicts.h"

#include <algorithm>

#include "base/process.h"
#include "base/text.h"
#include "explain/explain.h"

namespace watchdog {
namespace {

constexpr size_t kMostRemembered = 8;
constexpr Millis kOneIncident = 10'000;

void addPath(const Member& speaker, uint64_t verdict, Report& report) {
  report.unixTime = std::time(nullptr);
  if (!speaker.snapshot.reportDir.empty()) {
    report.path = cat(
        speaker.snapshot.reportDir, "/hang-", report.unixTime, '-', verdict % 1'000'000, ".json");
    report.message +=
        printable(cat("Full report: ", report.path, " on ", speaker.identity.host), 4096)
            .insert(0, "\n");
  }
}

} // namespace

// A rank that leaves because of a verdict, and a second waiter for the same dead rank, are still
// the same incident.
const Report* Verdicts::earlierReport(const Finding& finding, Millis now) const {
  if (!isDeparture(finding.cause) || finding.suspects.empty()) {
    return nullptr;
  }
  const Snapshot& suspect = roster_.job()[finding.suspects.front()].snapshot;
  for (auto past = past_.rbegin(); past != past_.rend(); ++past) {
    const Report& report = past->verdict.report;
    const bool recent = now - past->at < kOneIncident;
    if ((suspect.verdict == past->verdict.id && (recent || suspect.life == Life::Crashed)) ||
        (recent && report.cause == finding.cause && report.suspects == RankSet(finding.suspects))) {
      return &report;
    }
  }
  return nullptr;
}

void Verdicts::issue(const Finding& finding, Millis now) {
  const Job& job = roster_.job();
  Verdict verdict{
      .id = randomNumber() | 1U,
      .scope = RankSet(finding.scope),
      .spared = RankSet(finding.spared),
      .lanes = finding.lanes};
  verdict.departed = isDeparture(finding.cause) ? RankSet(finding.suspects) : RankSet();
  if (const Report* earlier = earlierReport(finding, now)) {
    verdict.report = *earlier;
    verdict.speaker = kNoRank;
  } else {
    const auto speaker = std::find_if(finding.scope.begin(), finding.scope.end(), [&](Rank rank) {
      return job[rank].isActive();
    });
    verdict.speaker = speaker != finding.scope.end() ? *speaker : roster_.lowestActive();
    verdict.report = explain(job, finding);
    addPath(job[verdict.speaker], verdict.id, verdict.report);
  }
  Spreading spreading{.verdict = verdict.id};
  Millis longestRescue = 0;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    if (job[rank].isActive()) {
      spreading.awaited.insert(rank);
      longestRescue = std::max(longestRescue, job[rank].snapshot.rescueTime);
    }
  }
  const Millis patience = 1500 + (roster_.worldSize() / 8) + longestRescue;
  spreading.deadline = now + patience;
  verdict.releaseWithin = patience + 500;
  spreading_ = std::move(spreading);
  roster_.broadcast(verdict);
  remember(verdict, now);
}

void Verdicts::remember(const Verdict& verdict, Millis now) {
  const auto isIt = [&](const Past& each) { return each.verdict.id == verdict.id; };
  if (std::none_of(past_.begin(), past_.end(), isIt)) {
    past_.push_back({verdict, now});
  }
  if (past_.size() > kMostRemembered) {
    past_.pop_front();
  }
}

void Verdicts::onJoined(Rank rank) {
  for (const Past& past : past_) {
    roster_.send(rank, past.verdict);
    // With a rescue, only the deadline is safe: the others may still be saving.
    const bool mayBeRescuing = past.verdict.releaseWithin > 2000 + (roster_.worldSize() / 8);
    if (!mayBeRescuing && !(spreading_ && spreading_->verdict == past.verdict.id)) {
      roster_.send(rank, Release{past.verdict.id});
    }
  }
}

void Verdicts::onReady(Rank rank, uint64_t verdict) {
  if (spreading_ && spreading_->verdict == verdict) {
    spreading_->awaited.erase(rank);
  }
}

void Verdicts::onCrashedWith(uint64_t verdict) {
  const auto sparedSome = [&](const Past& each) {
    return each.verdict.id == verdict && !each.verdict.spared.empty();
  };
  if (std::any_of(past_.begin(), past_.end(), sparedSome) && enforced_.insert(verdict).second) {
    roster_.broadcast(Enforce{verdict});
  }
}

void Verdicts::tick(Millis now) {
  if (!spreading_) {
    return;
  }
  auto& awaited = spreading_->awaited;
  while (!awaited.empty() && !roster_.isConnected(*awaited.begin())) {
    awaited.erase(awaited.begin());
  }
  if (awaited.empty() || now >= spreading_->deadline) {
    roster_.broadcast(Release{spreading_->verdict});
    spreading_.reset();
  }
}

} // namespace watchdog
