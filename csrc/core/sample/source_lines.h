#pragma once

#include "core/host/host.h"
#include "core/model/hint.h"
#include "core/model/snapshot.h"

namespace watchdog {

// Reads the text of the user's frames, and of each innermost one, in a bounded time.
void addSourceLines(Snapshot& snapshot, bool withSurroundings = false);
// Then those that are in no file, as in a notebook. It waits a bounded time for the GIL.
void addCachedLines(Host& host, Snapshot& snapshot);

// Whether the line at the top of the stack looks like one that makes the host wait for its GPU.
Hint<bool> seemsToWaitForDevice(const Stack& stack);

} // namespace watchdog
