#pragma once

#include <optional>

#include "core/model/job.h"

namespace watchdog {

// Two ranks hold different values in the same parameters of a DDP model, after the same step.
struct PartedReplicas {
  Rank rank = kNoRank;
  Rank otherRank = kNoRank;
  const ReplicaChecksum* replica = nullptr; // This is the checksum that `rank` has sent.
};

std::optional<PartedReplicas> findPartedReplicas(const Job& job);

} // namespace watchdog
