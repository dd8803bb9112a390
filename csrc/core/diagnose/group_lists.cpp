#include "core/diagnose/follow_up.h"

#include <algorithm>
#include <map>

namespace watchdog {
namespace {

struct Given {
  const RankSet* members = nullptr;
  const Stack* stack = nullptr;
  std::vector<Rank> callers;
};
using Lists = std::map<uint64_t, Given>; // The key is the hash of the members.

// Groups the ranks' new_group calls by the group's name. A call by a rank that is not among the
// members it listed does no harm, so it is kept only for the group `stuckName`.
std::map<std::string, Lists> listsByName(const Job& job, const std::string& stuckName) {
  std::map<std::string, Lists> byName;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    const Snapshot& own = job[rank].snapshot;
    const auto add = [&](const std::string& name, const RankSet& members, SiteId site) {
      if (members.contains(rank) || name == stuckName) {
        Given& given = byName[name].try_emplace(members.hash(), Given{&members}).first->second;
        given.stack =
            given.stack == nullptr || given.stack->empty() ? &own.site(site) : given.stack;
        given.callers.push_back(rank);
      }
    };
    for (const FormedGroup& group : own.formed) {
      add(group.name, group.members, group.site);
    }
    for (const Wait& wait : own.waits) {
      if (wait.kind == WaitKind::NewGroup && !wait.splits) {
        add(wait.name, wait.members, wait.call.site);
      }
    }
  }
  return byName;
}

bool overlap(const Lists& lists) {
  std::vector<Rank> all;
  for (const auto& [hash, given] : lists) {
    const std::vector<Rank> members = given.members->list();
    all.insert(all.end(), members.begin(), members.end());
  }
  std::ranges::sort(all);
  return std::ranges::adjacent_find(all) != all.end();
}

} // namespace

std::vector<GroupList> findConflictingLists(const Job& job, const Finding& finding) {
  const LaneState* lane = laneOf(job, finding.stuck);
  const Wait* wait = finding.stuck.wait;
  const std::string stuckName = finding.stuck.waitsIn(WaitKind::NewGroup) ? wait->name
                                : lane != nullptr                         ? lane->group
                                                                          : "";
  const Lists* found = nullptr;
  const auto byName = listsByName(job, stuckName);
  for (const auto& [name, lists] : byName) {
    if ((found == nullptr || name == stuckName) && lists.size() > 1 && overlap(lists)) {
      found = &lists;
    }
  }
  std::vector<GroupList> conflicting;
  for (const auto& [hash, given] : found != nullptr ? *found : Lists{}) {
    conflicting.push_back({*given.members, RankSet(given.callers), given.stack});
  }
  const auto order = [&](const GroupList& each) {
    return std::pair(!each.callers.contains(finding.stuck.rank), each.callers.lowest());
  };
  std::ranges::sort(conflicting, {}, order);
  return conflicting;
}

} // namespace watchdog
