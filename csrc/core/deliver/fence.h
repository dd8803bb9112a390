#pragma once

#include <functional>
#include <memory>

#include "core/record/recorder.h"

namespace watchdog {

// Returns null once every collective so far has finished here and matched on all ranks, or else the
// incident that is to be raised. `pause` is called while it waits, and may throw.
std::shared_ptr<Incident> awaitFence(
    Recorder& recorder, SiteId site, const std::function<void()>& pause);

} // namespace watchdog
