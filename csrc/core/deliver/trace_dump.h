#pragma once

#include <functional>
#include <memory>

#include "core/base/detached.h"
#include "core/record/lane.h"

namespace watchdog {

// Has the backend dump its trace, first bare and then, if asked, with stacks. The flag is set once
// both have read the trace, which an abort would change.
DoneFlag startTraceDump(std::shared_ptr<Lane> lane, bool withStacks);

// For stacks, torch imports a large part of itself, which takes seconds and would crash a Python
// that is shutting down. This waits for a bounded time, and in its second half keeps calling
// `interrupt` with the ident of the thread that imports.
void awaitTraceDumps(const std::function<void(uint64_t)>& interrupt);

} // namespace watchdog
