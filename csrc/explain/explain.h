#pragma once

#include <string>

#include "diagnose/finding.h"
#include "diagnose/stragglers.h"

namespace watchdog {

// With the path of the report and the exception's name, a message stays within 40 lines.
constexpr size_t kMostMessageLines = 37;

Report explain(const Job& job, const Finding& finding);

std::string_view causeName(Cause cause);
std::string_view errorClassName(Cause cause);

// The report in schema 1.
std::string toJson(const Report& report);

// What torchrun reads from a worker's error file, to show in its summary.
std::string launcherErrorJson(const Report& report);

// Where every rank is now, as JSON. `finding` may be null.
std::string statusJson(const Job& job, const Finding* finding, const StragglerWatch& stragglers);

std::string describeStraggler(const Job& job, const Straggler& straggler);

} // namespace watchdog
