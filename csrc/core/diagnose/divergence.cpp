#include <algorithm>

#include "core/diagnose/follow_up.h"

namespace watchdog {
namespace {

// Passes says how often a rank has passed one call site.
struct Passes {
  const Stack* stack = nullptr;
  uint64_t count = 0;
  uint64_t firstSeq = UINT64_MAX;
  uint64_t lastSeq = 0;

  bool coincides(const Passes& other) const {
    return count == other.count && firstSeq == other.firstSeq && lastSeq == other.lastSeq;
  }
};

std::map<uint64_t, Passes> passesOf(const Snapshot& snapshot, LaneId lane, bool withPackages) {
  std::map<uint64_t, Passes> passes;
  const LaneState* own = snapshot.lane(lane);
  for (const SiteCount& counted : own != nullptr ? own->siteCounts : std::vector<SiteCount>{}) {
    const Stack& stack = snapshot.site(counted.site);
    Stack users;
    std::ranges::copy_if(stack, std::back_inserter(users), [&](const Frame& each) {
      return each.user || (withPackages && isProgram(each));
    });
    if (!stack.empty()) {
      Passes& site = passes[stackKey(users.empty() ? stack : users)];
      site = {
          &stack, site.count + counted.count, std::min(site.firstSeq, counted.firstSeq),
          std::max(site.lastSeq, counted.lastSeq)};
    }
  }
  return passes;
}

// Picks a suspect, or else a rank whose call differs, and the rank in the stuck call.
std::optional<std::pair<Rank, Rank>> ranksToCompare(const Finding& finding) {
  const Involved& stuck = finding.stuck;
  if (!finding.suspects.empty()) {
    return std::pair(finding.suspects.front(), stuck.rank);
  }
  const Involved* other =
      findFirst(finding.involved, [&](auto& each) { return finding.differsFromStuckCall(each); });
  return other != nullptr ? std::optional(std::pair(other->rank, stuck.rank)) : std::nullopt;
}

// Compares how often two ranks have passed each call site before the stuck call. Ranks that kept in
// step have equal counts.
void compareCounts(const Job& job, bool withPackages, Finding& finding) {
  const auto ranks = finding.focus() ? ranksToCompare(finding) : std::nullopt;
  if (!ranks) {
    return;
  }
  const auto odd = passesOf(job[ranks->first].snapshot, finding.stuck.lane, withPackages);
  const auto usual = passesOf(job[ranks->second].snapshot, finding.stuck.lane, withPackages);
  const auto total = [](const auto& passes) {
    uint64_t sum = 0;
    for (const auto& [key, site] : passes) {
      sum += site.count;
    }
    return sum;
  };
  if (total(odd) != total(usual)) {
    return; // The two ranks began counting at different calls.
  }
  // Two lines whose calls always matched each other are the two branches of an `if rank == 0`.
  const auto hasTwin = [](const Passes& site, const auto& own, const auto& others) {
    return std::ranges::any_of(others, [&](const auto& other) {
      return !own.contains(other.first) && other.second.coincides(site);
    });
  };
  for (const auto& [key, site] : odd) {
    const auto same = usual.find(key);
    if (same == usual.end() ? !hasTwin(site, odd, usual) : same->second.count != site.count) {
      const bool alone = same == usual.end();
      finding.divergences.push_back(
          {site.stack, ranks->first, site.count, alone ? 0 : same->second.count,
           alone ? site.firstSeq : 0});
    }
  }
  for (const auto& [key, site] : usual) {
    if (!odd.contains(key) && !hasTwin(site, usual, odd)) {
      finding.divergences.push_back({site.stack, ranks->first, 0, site.count, site.firstSeq});
    }
  }
  // A line that only one rank ran marks where their paths split. It sorts first, then the rarest.
  const auto order = [](const Divergence& each) {
    return std::tuple(each.firstSeq == 0, each.firstSeq, std::max(each.count, each.othersCount));
  };
  std::ranges::sort(finding.divergences, {}, order);
}

} // namespace

// Call sites are first told apart by the user's frames alone, because inside a library the root
// rank may take another path on purpose.
void findDivergences(const Job& job, Finding& finding) {
  compareCounts(job, false, finding);
  if (!finding.divergences.empty()) {
    finding.tainted = true;
    return;
  }
  compareCounts(job, true, finding);
  for (Divergence& each : finding.divergences) {
    each.inPackage = true;
  }
}

} // namespace watchdog
