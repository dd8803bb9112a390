#pragma once

#include <string>

#include "core/base/time.h"

namespace watchdog {

// The arguments of enable(), as far as the core needs them.
struct Settings {
  Millis timeout = kNever; // kNever: keep to torch's deadlines
  Millis warnAfter = 30'000;
  Millis rescueTime = 0; // 0: there is no on_hang callback
  bool raises = true;
  bool timesIdleWaits = false; // timeout_scope="all"
  std::string reportDir;
  bool intercepts = true; // else no adapter is started, and all lanes are polled
};

} // namespace watchdog
