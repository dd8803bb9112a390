#pragma once

#include "core/sample/inspector.h"

namespace watchdog {

// Adds to an inspection, within a bounded time, the threads and child processes that the main
// thread waits for. Each DataLoader worker also gets its worker id.
void followMainThread(Host& host, Inspection& inspection);

} // namespace watchdog
