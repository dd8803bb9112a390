#pragma once

#include "core/wording/phrases.h"

namespace watchdog {

// Returns what a scheduler should do about a finding, if no host has any evidence against it.
NextStep nextStepOf(const Job& job, const Finding& finding);
// These two return what a scheduler should do after a rank was killed, or got this CUDA error.
NextStep nextStepAfter(const Death& death);
NextStep nextStepAfterCudaError(std::string_view error);

// Adds the evidence in the ranks' snapshots to the report. Evidence that bears on these suspects
// changes the report's `nextStep` and `suspectHosts`, which must already be set.
void addEvidence(const Job& job, const std::vector<Rank>& suspects, Report& report);
// Sets the report's `nextStep`, and adds the evidence if a machine can cause such a finding.
void addMachines(const Job& job, const Finding& finding, Report& report);

// Returns at most four lines, with the report's gravest evidence.
Lines evidenceLines(const Report& report);
// Returns the advice that the evidence supports, to be given in place of any other, or "".
std::string adviceOnMachines(const Report& report);

} // namespace watchdog
