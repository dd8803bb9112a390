#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/record/lane.h"

namespace watchdog {

// Shuts each failed group's backend down within a bounded time, because that may block.
void retire(const std::vector<std::shared_ptr<Lane>>& lanes);

// Waits for `done`, and gives up once `patience` passes in which no call of a failed group ends. An
// abort works through a GPU's queue call by call, and an exit meanwhile crashes in CUDA.
void awaitWhileCallsEnd(const Lanes& lanes, Millis patience, const std::function<bool()>& done);

} // namespace watchdog
