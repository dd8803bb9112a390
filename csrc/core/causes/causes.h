#pragma once

#include "core/diagnose/finding.h"

namespace watchdog {

// All that the rules have to say about a job.
struct Diagnosis {
  std::optional<Finding> finding; // the most urgent
  // Waits whose clocks start again: they wait for a rank that has been granted longer.
  std::vector<std::pair<Rank, WaitId>> excused;
};

// Both are pure. Warnings, verdicts, the status and the simulation all come from here.
Diagnosis diagnose(const Job& job);
Report explain(const Job& job, const Finding& finding);

} // namespace watchdog
