#pragma once

#include "core/model/evidence.h"
#include "core/model/rank_set.h"

namespace watchdog {

// Finds the threads and child processes of this rank that stay in one uninterruptible wait for I/O,
// with the mount of each. It watches any such wait for kBlockedIoTime, and may itself block.
Evidence findBlockedIo(Rank rank);

} // namespace watchdog
