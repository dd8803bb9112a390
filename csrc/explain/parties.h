#pragma once

#include "diagnose/finding.h"

namespace watchdog {

// Folds the involved ranks into parties of like ranks, the most telling first. `shown` is how many
// of them belong in the message; the rest are ranks that have nothing to do with it.
struct Parties {
  std::vector<Party> all;
  size_t shown = 0;
};
Parties foldRanks(const Job& job, const Finding& finding);

// Every rank by what it is doing, with no blame attached.
std::vector<Party> foldJob(const Job& job);

} // namespace watchdog
