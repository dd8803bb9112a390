#pragma once

#include "core/diagnose/finding.h"

namespace watchdog {

// The members that some ranks gave one new_group call.
struct GroupList {
  RankSet members;
  RankSet callers;
  const Stack* stack = nullptr; // of the first caller
};

// Torch names a group by counting new_group calls, and its members meet under that name. Returns
// the lists, two or more, that ranks gave one name though they overlap, with that of the stuck call
// first; or none.
std::vector<GroupList> findConflictingLists(const Job& job, const Finding& finding);

} // namespace watchdog
