#pragma once

#include <string>

#include "core/model/settings.h"
#include "core/model/snapshot.h"

namespace watchdog {

// Has watchdog/_webhook.py post the event, and waits for that. It runs as a process of its own,
// which needs no GIL of the job's, keeps its own deadline, and outlives the launcher's SIGTERM.
void postTo(const Webhook& webhook, const std::string& eventJson);

// The job's own source lines and exceptions may quote the URL.
void hideUrl(const Webhook& webhook, Snapshot& snapshot);

} // namespace watchdog
