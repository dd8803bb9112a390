#pragma once

#include "core/diagnose/wait_graph.h"

namespace watchdog {

// Adds to the finding the call sites that a suspect (or a rank whose call differs) and the rank in
// the stuck call have passed unequally often.
void findDivergences(const Job& job, Finding& finding);

// Decides which ranks raise and which groups fail.
void setScope(const WaitGraph& graph, Finding& finding);

// GroupList holds the list of members that some ranks gave to one new_group call.
struct GroupList {
  RankSet members;
  RankSet callers;
  const Stack* stack = nullptr; // This is the stack of the first caller.
};

// Torch names a group by counting new_group calls, and its members find each other by that name.
// Returns the different, overlapping lists that ranks gave under one name, with the stuck rank's
// first. The result is empty if there is no such conflict.
std::vector<GroupList> findConflictingLists(const Job& job, const Finding& finding);

// Says whether a faulty host could be behind the finding, so that the hosts should be examined.
bool canMachineCause(const Job& job, const Finding& finding);
// Returns the lowest active rank of each host.
RankSet oneRankOfEachHost(const Job& job);

// A report names at most this many processes or hosts, because every rank gets a copy of it.
constexpr size_t kMostSuspectHosts = 1024;

// Returns the suspects' processes by host.
std::vector<ProcessesOnHost> suspectProcesses(const Job& job, const RankSet& suspects);

// Returns the suspects' hosts, sorted. A call that all ranks made and that does not complete has no
// suspects. The result is then the one or two hosts that the stuck calls point to, or is empty.
std::vector<std::string> suspectHosts(const Job& job, const Finding& finding);

} // namespace watchdog
