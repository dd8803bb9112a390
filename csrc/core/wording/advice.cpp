#include <algorithm>
#include <map>
#include <set>

#include "core/wording/clues.h"
#include "core/wording/machines.h"
#include "core/wording/phrases.h"
#include "core/wording/set_up.h"
#include "core/wording/stack_fork.h"

namespace watchdog {
namespace {

std::string placeOfCall(const Job& job, const Finding& finding, Rank rank, const Call& call) {
  const Stack& stack = job[rank].snapshot.site(call.site);
  return placeOf(stack, partInPackage(stack, stackOf(job, finding.stuck)));
}

// Returns " at train.py:41", or each rank's own line if they made the call at different ones.
std::string atPlacesOfRanks(const Job& job, const Finding& finding, const Call& call) {
  constexpr size_t kMostPlaces = 3;
  std::map<std::string, std::vector<Rank>> byPlace;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    const LaneState* lane = job[rank].snapshot.lane(finding.stuck.lane);
    if (const Call* own = lane != nullptr ? lane->callAt(call.slot) : nullptr) {
      byPlace[placeOfCall(job, finding, rank, *own)].push_back(rank);
    }
  }
  byPlace.erase("");
  std::vector<std::string> parts;
  for (auto each = byPlace.begin(); each != byPlace.end() && parts.size() < kMostPlaces; ++each) {
    parts.push_back(
        cat(each->first, byPlace.size() > 1 ? " on " + RankSet(each->second).describe() : ""));
  }
  return withPrefix(" at ", join(parts, " and "));
}

void addLastAgreed(const Job& job, const Finding& finding, Lines& lines) {
  const LaneState* lane = laneOf(job, finding.stuck);
  if (lane == nullptr || !finding.focus() || !finding.divergences.empty()) {
    return;
  }
  const auto before = std::find_if(
      lane->calls->rbegin(), lane->calls->rend(),
      [&](const Call& each) { return each.seq < finding.stuck.call->seq; });
  if (before != lane->calls->rend()) {
    const Stack& stack = job[finding.stuck.rank].snapshot.site(before->site);
    lines.push_back(cat(
        "The last call that all ranks agreed on was #", before->seq, ", ",
        libraryCallOf(before->signature.op, stack), atPlacesOfRanks(job, finding, *before), '.'));
  }
}

// Returns "train.py:41", or "train.py:41 (from train.py:90)" if that line has several callers.
// Calls are counted by their whole stack, so the count is only that of this caller.
std::string placeOfDivergence(const Job& job, const Finding& finding, const Divergence& counted) {
  std::string place = placeOf(*counted.stack, counted.inPackage);
  for (const Rank rank : {counted.rank, finding.stuck.rank}) {
    for (const Site& site : job[rank].snapshot.sites) {
      const StackFork fork(*counted.stack, site.stack);
      if (fork.hasTwoLines && placeOf(site.stack, counted.inPackage) == place &&
          isProgram(*fork.lastInCommon(0)) && (counted.inPackage || fork.lastInCommon(0)->user)) {
        return cat(place, " (from ", placeOf(*fork.lastInCommon(0)), ')');
      }
    }
  }
  return place;
}

void addDivergences(const Job& job, const Finding& finding, Lines& lines) {
  for (size_t at = 0; at < std::min<size_t>(finding.divergences.size(), 2); ++at) {
    const Divergence& each = finding.divergences[at];
    lines.push_back(
        cat(at == 0 ? "First divergence: rank " : "Also, rank ", each.rank, " made ",
            each.count == 0 ? "no" : cat(each.count),
            each.count > 1 ? " collectives at " : " collective at ",
            placeOfDivergence(job, finding, each), ", the others ",
            each.othersCount == 0 ? "none" : cat(each.othersCount),
            each.firstSeq != 0 ? cat(" (first at #", each.firstSeq, ')') : "", '.'));
  }
}

std::vector<Rank> membersOfStuckCall(const Job& job, const Finding& finding) {
  const LaneState* lane = laneOf(job, finding.stuck);
  return (lane != nullptr ? lane->members : finding.stuck.wait->members).list();
}

void addHosts(const Job& job, const Finding& finding, Lines& lines) {
  constexpr size_t kMostHosts = 8;
  std::set<std::string> hosts;
  for (const Rank rank : membersOfStuckCall(job, finding)) {
    hosts.insert(job[rank].identity.host);
  }
  hosts.erase("");
  std::vector<std::string> shown(hosts.begin(), hosts.end());
  shown.resize(std::min(shown.size(), kMostHosts));
  if (!hosts.empty()) {
    lines.push_back(cat(
        "Hosts: ", join(shown, ", "),
        hosts.size() > kMostHosts ? cat(" and ", hosts.size() - kMostHosts, " more") : "", '.'));
  }
}

void addGpus(const Job& job, const Finding& finding, Lines& lines) {
  constexpr size_t kMostGpus = 8;
  const std::string& host = job[finding.suspects.front()].identity.host;
  std::map<std::string, std::vector<Rank>> byGpu;
  for (const Rank rank : membersOfStuckCall(job, finding)) {
    if (job[rank].identity.host == host && !job[rank].snapshot.gpu.empty()) {
      byGpu[job[rank].snapshot.gpu].push_back(rank);
    }
  }
  std::vector<std::string> parts;
  for (auto each = byGpu.begin(); each != byGpu.end() && parts.size() < kMostGpus; ++each) {
    parts.push_back(cat(RankSet(each->second).describe(), " on ", each->first));
  }
  lines.push_back(cat("GPUs on ", host, ": ", join(parts, "; "), '.'));
}

std::string whatMayBreak(const Job& job, const Finding& finding) {
  const auto sooner = [](const Involved& one, const Involved& other) {
    return one.wait->groupTimeout < other.wait->groupTimeout;
  };
  const std::string_view start = "Another thread or a timeout may still break this cycle";
  for (const Involved& link : finding.cycle) {
    if (const ThreadState* thread =
            findFirst(job[link.rank].snapshot.threads, &ThreadState::mayCall)) {
      return cat(
          start, ", such as ",
          thread->name.empty() ? "a thread" : cat("thread \"", thread->name, '"'), " of rank ",
          link.rank, withPrefix(" at ", placeOf(thread->stack)), '.');
    }
  }
  for (const Involved& link : finding.cycle) {
    if (link.wait->hold == Hold::Likely && link.wait->kind == WaitKind::Collective) {
      return cat("Rank ", link.rank, " is not seen to wait for its call, so it may still go on.");
    }
  }
  for (const Involved& link : finding.cycle) {
    const auto endsLater = [&](const Involved& other) {
      return other.wait->groupTimeout == link.wait->groupTimeout &&
             other.wait->counted < link.wait->counted;
    };
    if (link.wait->catchable && link.wait->hasHandler &&
        std::ranges::any_of(finding.cycle, endsLater)) {
      return cat("Rank ", link.rank, " times out first, and may catch that error and go on.");
    }
  }
  const auto [first, last] = std::ranges::minmax_element(finding.cycle, sooner);
  return first->wait->catchable && sooner(*first, *last)
             ? cat(start, ", such as rank ", first->rank, "'s timeout of ",
                   duration(first->wait->groupTimeout), '.')
             : cat(start, '.');
}

// Outside the default group, a rank's number does not identify it, so we add its host and pid.
void addProcesses(const Job& job, const Finding& finding, Lines& lines) {
  constexpr size_t kMostProcesses = 3;
  std::vector<Rank> ranks = finding.suspects;
  for (const Involved& each : finding.involved) {
    if (ranks.size() < kMostProcesses && std::ranges::count(ranks, each.rank) == 0) {
      ranks.push_back(each.rank);
    }
  }
  std::vector<std::string> parts;
  for (size_t at = 0; at < std::min(ranks.size(), kMostProcesses); ++at) {
    if (const Identity& who = job[ranks[at]].identity; who.pid != 0) {
      parts.push_back(cat(
          "rank ", who.rank, " is pid ", who.pid, " on ", who.host,
          who.defaultRank != kNoRank
              ? cat(" (rank ", who.defaultRank, " of ", who.defaultSize, " in its default group)")
              : ""));
    }
  }
  lines.push_back(cat("Ranks are those of ", job.world(), ": ", join(parts, "; "), '.'));
}

void addDamage(const Job& job, const Finding& finding, Lines& lines) {
  const LaneState* lane = laneOf(job, finding.stuck);
  if (finding.tainted && finding.cause == Cause::Transport) {
    lines.emplace_back("After an NCCL error, GPU tensors may hold wrong values.");
  } else if (finding.tainted) {
    lines.push_back(
        cat("Calls that did not belong together ",
            finding.hasMismatchCompleted() ? "have completed" : "can complete",
            ", so tensors may hold wrong values."));
  } else if (
      lane != nullptr && !lane->has(Trait::CanReleaseWaiter) && finding.urgency >= Urgency::Due &&
      !finding.refused && !job.offlineEvidence && !lane->has(Trait::Polled) &&
      !lane->has(Trait::OnlyWarns)) {
    lines.emplace_back(
        "Once NCCL is aborted, GPU tensors may hold garbage, so saves are refused. on_hang can "
        "save before that.");
  }
  if (finding.canOnlyWarn(job)) {
    lines.emplace_back("On this communicator the watchdog only warns, and ends nothing.");
  }
}

} // namespace

void addAdvice(
    const Job& job,
    const Finding& finding,
    const Report& report,
    const Lines& otherWorlds,
    Lines& lines) {
  if (finding.variant == Variant::NothingWrong) {
    return;
  }
  const Wait* stuck = finding.stuck.wait;
  if (finding.cause == Cause::Mismatch || finding.cause == Cause::Finished) {
    addLastAgreed(job, finding, lines);
  }
  addDivergences(job, finding, lines);
  if (!job.world().empty()) {
    addProcesses(job, finding, lines);
  }
  lines.insert(lines.end(), otherWorlds.begin(), otherWorlds.end());
  if (stuck != nullptr && !stuck->note.empty()) {
    lines.push_back(stuck->note);
  }
  addOtherProcesses(job, finding, lines);
  if (finding.cause == Cause::Transport ||
      (finding.cause == Cause::Rendezvous && finding.variant == Variant::Plain &&
       finding.suspects.empty())) {
    addHosts(job, finding, lines);
  }
  if (finding.variant == Variant::SharedDevice || finding.variant == Variant::OtherDevice) {
    addGpus(job, finding, lines);
  }
  if (finding.refused) {
    lines.push_back(cat("Torch refused the call: ", printable(stuck->error, 200)));
  }
  if (finding.abortIsShared && finding.urgency >= Urgency::Due) {
    lines.emplace_back("The NCCL groups share their resources (splitShare), so they all fail.");
  }
  if (finding.variant == Variant::Unproven && finding.urgency < Urgency::Due) {
    lines.push_back(whatMayBreak(job, finding));
  }
  addDamage(job, finding, lines);
  const Clue* clue = findFirst(report.clues, [](auto& each) { return !each.remedy.empty(); });
  std::string remedy = adviceOnMachines(report);
  if (remedy.empty()) {
    remedy = clue != nullptr ? cat(clue->remedy) : remedyOf(job, finding);
  }
  if (!remedy.empty()) {
    lines.push_back(std::move(remedy));
  }
}

} // namespace watchdog
