#pragma once

#include <map>

#include "core/diagnose/finding.h"

namespace watchdog {

// RankSummaries joins the ranks in the same state and place, and lists the most telling first.
struct RankSummaries {
  std::vector<RankSummary> all;
  // The first `shown` summaries go in the message. The rest have no part in the hang.
  size_t shown = 0;
};
RankSummaries summarizeRanks(const Job& job, const Finding& finding);

std::vector<RankSummary> summarizeJob(const Job& job);

// Holds what nameOf() has returned for each stack and op. Ranks that are alike share their stacks.
using CallNames = std::map<std::pair<const Stack*, Op>, std::string>;

// These two return the state and the line of text of one rank, which is in a call or in none. The
// number of the call `stuck` is left out, because the headline has it.
RankSummary describeCall(
    const Job& job, const Involved& involved, const Involved& stuck, CallNames& names);
RankSummary describeRank(const Job& job, Rank rank, LaneId lane);

std::vector<Step> transfersOf(const Snapshot& own, LaneId lane, size_t most);

} // namespace watchdog
