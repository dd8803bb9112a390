#pragma once

#include <string>

#include "core/model/snapshot.h"

namespace watchdog {

// What the kernel says a thread is doing. `folder` is its folder under /proc.
Activity activityAt(const std::string& folder);

} // namespace watchdog
