#include "core/base/process.h"
#include "core/causes/causes.h"
#include "core/coordinator/verdicts.h"
#include "core/wording/explain.h"

namespace watchdog {
namespace {

constexpr size_t kWholeSummaries = 2;

// Every rank gets the report, so in a large job only the first summaries keep their stacks.
void trimDetail(Rank worldSize, Report& report) {
  constexpr size_t kBytesInAllCopies = size_t{64} << 20U;
  size_t bytes = 0;
  for (size_t at = 0; at < report.summaries.size(); ++at) {
    RankSummary& summary = report.summaries[at];
    bytes += encode(Verdict{.report = {.summaries = {summary}}})->size();
    if (at >= kWholeSummaries && bytes > kBytesInAllCopies / worldSize) {
      summary.stack.clear();
      summary.history.clear();
      summary.threads.clear();
      summary.workers.clear();
      summary.awaited.clear();
      summary.transfers.clear();
      summary.exceptions.clear();
    }
  }
}

// Returns whether two reports show the same mismatch or deadlock, at the same lines and call count.
bool showSameSlip(const Report& one, const Report& other) {
  const auto isAlike = [](const RankSummary& first, const RankSummary& second) {
    const Stack frames = programFrames(first.stack);
    return !frames.empty() && stackKey(frames) == stackKey(programFrames(second.stack));
  };
  return (one.cause == Cause::Mismatch || one.cause == Cause::Deadlock) &&
         std::tie(one.cause, one.seq, one.op, one.tainted) ==
             std::tie(other.cause, other.seq, other.op, other.tainted) &&
         std::min(one.summaries.size(), other.summaries.size()) >= kWholeSummaries &&
         std::equal(
             one.summaries.begin(), one.summaries.begin() + kWholeSummaries,
             other.summaries.begin(), isAlike);
}

} // namespace

uint64_t newVerdictId() {
  return randomNumber() | 1U;
}

void noteCrossing(const Job& job, const Finding& finding, Verdict& verdict) {
  if (const auto crossing = crossingOf(job, finding)) {
    verdict.crossingRank = crossing->rank;
    verdict.crossingWait = crossing->outsideWait;
  }
}

// Returns the earlier report if this finding is only a consequence of that incident, as when a rank
// exits because of a verdict, or a second rank waits for the same dead one.
const Report* Verdicts::earlierReport(const Finding& finding, Millis now) const {
  if (finding.suspects.empty()) {
    return nullptr;
  }
  const Snapshot& suspect = roster_.job()[finding.suspects.front()].snapshot;
  const bool hasCrashed = suspect.life == Life::Crashed;
  const auto isItsOrigin = [&](const Issued& earlier) {
    const Report& report = earlier.verdict.report;
    const bool isRecent = now - earlier.at < kOneIncident;
    // What the suspect does now follows from its hang in another communicator, and is not new.
    if (earlier.verdict.isRelayed && suspect.verdict == report.incident &&
        (hasCrashed ? report.isErrorOf(suspect.crash) : isRecent)) {
      return true;
    }
    // A rank that has recovered from our error and then crashes has a new error, to be reported.
    const bool crashesAnew = hasCrashed && suspect.verdict == 0 &&
                             !report.isErrorOf(suspect.crash) && now - earlier.at >= kTimeToHear;
    const bool leavesWithIt = suspect.verdict == earlier.verdict.id && (isRecent || hasCrashed);
    const bool wasInScope =
        !crashesAnew && earlier.verdict.scope.contains(finding.suspects.front());
    const bool repeatsIt =
        report.cause == finding.cause && report.suspects == RankSet(finding.suspects);
    return isDeparture(finding.cause) && (leavesWithIt || (isRecent && (wasInScope || repeatsIt)));
  };
  const auto origin = std::find_if(issued_.rbegin(), issued_.rend(), isItsOrigin);
  return origin != issued_.rend() ? &origin->verdict.report : nullptr;
}

// In a job with several dimensions of parallelism, one bug hangs each of many parallel groups.
// Returns the report that other ranks have just got for the same bug, or null.
const Report* Verdicts::twinOf(const Report& report, const RankSet& scope, Millis now) const {
  const Report* twin = nullptr;
  for (const Issued& earlier : issued_) {
    const Verdict& verdict = earlier.verdict;
    if (verdict.listsOwnRanks && now - earlier.at < kOneIncident &&
        showSameSlip(verdict.report, report)) {
      const auto hadIt = [&](Rank rank) { return verdict.scope.contains(rank); };
      if (std::ranges::any_of(scope.list(), hadIt)) {
        return nullptr;
      }
      twin = &verdict.report;
    }
  }
  return twin;
}

// Chooses one rank of each host to print the whole error, unless the host has one for this incident
// already. A rank that waits in a call is preferred, because one that is stuck elsewhere may be
// killed before it prints anything.
RankSet Verdicts::choosePrinters(const Verdict& verdict) const {
  const Job& job = roster_.job();
  std::unordered_set<std::string_view> hosts;
  for (const Issued& earlier : issued_) {
    if (earlier.verdict.report.incident == verdict.report.incident) {
      for (const Rank rank : earlier.verdict.printers.list()) {
        hosts.insert(job[rank].identity.host);
      }
    }
  }
  std::vector<Rank> ranks = verdict.scope.list();
  std::ranges::stable_partition(ranks, [&](Rank rank) {
    return std::ranges::any_of(job[rank].snapshot.waits, &Wait::isCall);
  });
  ranks.insert(ranks.begin(), verdict.speaker);
  std::ranges::copy(verdict.spared.list(), std::back_inserter(ranks));
  std::vector<Rank> printers;
  for (const Rank rank : ranks) {
    if (job[rank].isActive() && hosts.insert(job[rank].identity.host).second) {
      printers.push_back(rank);
    }
  }
  return RankSet(printers);
}

void Verdicts::issue(const Finding& finding, const Report* traced, Millis now) {
  const Job& job = roster_.job();
  Verdict verdict{
      .id = newVerdictId(),
      .scope = RankSet(finding.scope),
      .spared = RankSet(finding.spared),
      .cutOff = RankSet(finding.cutOff),
      .survivable = finding.survivable,
      .forestallsDump = finding.forestallsDump,
      .skipsRescue = finding.hasBarrierGivenUp(),
      .lanes = finding.lanes};
  if (finding.lanes.size() <= kMostLanesForAll) {
    // With this list, only some ranks of each failed Gloo group close their connections.
    verdict.cutOffByLane = finding.cutOffByLane;
  }
  noteCrossing(job, finding, verdict);
  for (const Involved& each : finding.involved) {
    verdict.waited = std::max(verdict.waited, each.wait != nullptr ? each.wait->counted : 0);
  }
  const Report* earlier = earlierReport(finding, now);
  if (earlier == nullptr) {
    verdict.report = traced != nullptr ? *traced : explain(job, finding);
    verdict.listsOwnRanks = traced == nullptr;
    const bool mayBeTwin = verdict.listsOwnRanks && !verdict.survivable;
    earlier = mayBeTwin ? twinOf(verdict.report, verdict.scope, now) : nullptr;
    verdict.isTwin = earlier != nullptr;
  }
  if (earlier != nullptr) {
    verdict.report = *earlier;
    verdict.speaker = kNoRank;
  } else {
    const auto speaker =
        std::ranges::find_if(finding.scope, [&](Rank rank) { return job[rank].isActive(); });
    verdict.speaker = speaker != finding.scope.end() ? *speaker : roster_.lowestActive();
    verdict.report.incident = verdict.id;
    trimDetail(roster_.worldSize(), verdict.report);
    verdict.report.endsJob = true;
    const Death& death = finding.death(job);
    verdict.report.path = death.reportPath;
    verdict.logger = death.reportPath.empty() ? roster_.logger() : kNoRank;
    verdict.poster = death.isPosted ? kNoRank : roster_.poster();
    const Member& writer = job[verdict.speaker];
    addPath(writer.snapshot.reportDir, writer.identity.host, verdict.id, verdict.report);
  }
  spread(std::move(verdict), now);
}

} // namespace watchdog
