#pragma once

#include <string>
#include <vector>

#include "diagnose/finding.h"

namespace watchdog {

// The first line: what is wrong, and on which rank.
std::string headline(const Job& job, const Finding& finding);

// The closing lines: what else is known, then what to do.
std::vector<std::string> advice(const Job& job, const Finding& finding);

} // namespace watchdog
