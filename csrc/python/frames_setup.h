#pragma once

namespace watchdog {

// The parts of learnInterpreter. Both need the GIL.

void findThreadList();
void guardSitesAtExit();

} // namespace watchdog
