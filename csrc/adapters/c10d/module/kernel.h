#pragma once

namespace watchdog {

// Puts our kernel in front of every c10d operator, or has the dispatcher skip it. With the GIL.
void setIntercepting(bool intercepts);

} // namespace watchdog
