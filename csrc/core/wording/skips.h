#pragma once

#include "core/model/report.h"

namespace watchdog {

// Each of these returns a one-line report on why a block of watchdog.step cannot take effect. An
// `exception` without a type stands for a call of step.skip().
Report causeOfException(Rank rank, const Crash& exception);
Report causeOfVerdict(const Report& verdict);
Report causeOfOtherCount(Rank rank);
// Reports that `ranks` cannot say whether their step went well. `earlier` is the cause for which
// the step would have been skipped, and may be empty.
Report causeOfMissingVotes(const RankSet& ranks, const Report& earlier);

std::string describeSkip(const Report& cause);

} // namespace watchdog
