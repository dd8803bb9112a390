#pragma once

#include <string>

#include "core/model/settings.h"

namespace watchdog {

// Has watchdog/_webhook.py post the event, and waits for that. It runs as a process of its own,
// which needs no GIL of the job's, keeps its own deadline, and outlives the launcher's SIGTERM.
void postTo(const Webhook& webhook, const std::string& eventJson);

} // namespace watchdog
