#pragma once

#include "core/diagnose/charges.h"
#include "core/model/job.h"
#include "core/model/slowdown.h"

namespace watchdog {

// A cause is a slowdown once it costs this share of the job's time.
constexpr double kLeastSlowdown = 0.1;

// Finds why the ranks that others waited for were late, from the stack samples and CPU times in
// their timelines. The costliest cause comes first. Slowdown::text is left empty.
std::vector<Slowdown> findSlowdowns(
    const Job& job, const Timelines& timelines, const Charges& charges);

// Says whether two slowdowns that were found at different times have the same cause.
bool isSameCause(const Slowdown& one, const Slowdown& other);

} // namespace watchdog
