#pragma once

#include <functional>
#include <memory>

#include "core/base/detached.h"
#include "core/record/lane.h"

namespace watchdog {

// Has the backend write its Flight Recorder dump, first without stacks and then, if asked, with
// them. The flag is set once both have read the recorder, which an abort would change.
DoneFlag startTraceDump(std::shared_ptr<Lane> lane, bool withStacks);

// Waits for a running dump. To add stacks, torch imports a large part of itself, which takes
// seconds and would crash a Python that is shutting down. After kLongestDump, `interrupt` is called
// repeatedly with the importing thread's ident, for at most as long again.
void awaitTraceDumps(const std::function<void(uint64_t)>& interrupt);

} // namespace watchdog
