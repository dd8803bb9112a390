#pragma once

#include <string>

#include "base/time.h"

namespace watchdog {

struct Settings {
  Millis timeout = kNever; // kNever: keep to torch's deadlines
  Millis warnAfter = 30'000;
  Millis rescueTime = 0; // 0: there is no on_hang callback
  bool raises = true;
  std::string reportDir;
};

} // namespace watchdog
