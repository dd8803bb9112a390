#pragma once

#include "core/sample/inspector.h"

namespace watchdog {

// What Python and the kernel know of the rank's background. It takes a bounded time, and what is
// not there by then is left out.
Background inspectBackground(Host& host, const Inspection& inspection, bool withActivity);

// Joins that to what the rank has written down itself.
void addInspected(Background inspected, bool isWitness, Background& recorded);

} // namespace watchdog
