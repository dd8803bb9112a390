#pragma once

#include <memory>
#include <vector>

#include "core/record/lane.h"

namespace watchdog {

// Retires them all within a bounded time: after a failure, anything may block.
void retire(const std::vector<std::shared_ptr<Lane>>& lanes);

} // namespace watchdog
