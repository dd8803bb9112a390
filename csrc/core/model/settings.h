#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/time.h"
#include "core/model/fields.h"

namespace watchdog {

struct Webhook {
  std::string url; // The URL is a secret, and must never be logged.
  std::vector<std::string> command;
  std::vector<std::string> environment;
  WATCHDOG_FIELDS(url, command, environment)
};

// Holds the arguments of enable(), as far as the core needs them.
struct Settings {
  Millis timeout = kNever; // With kNever, each wait keeps the deadline that torch gives it.
  Millis warnAfter = kDefaultWarnAfter;
  Millis rescueTime = 0; // The on_hang callback may take this long. It is 0 if there is none.
  bool raises = true;
  bool timesIdleWaits = false; // This is timeout_scope="all": `timeout` covers store waits too.
  std::string reportDir;
  bool intercepts = true; // This is false under the basic adapter, which polls from Python.
  std::shared_ptr<const Webhook> webhook;
  std::string jobId;
  bool isUnderTorchrun = false; // torchrun ends all of a host's ranks soon after the first fails.
  bool exits = false; // Under action="exit", a rank exits wherever it would raise.
  bool hasGpuDriver = false;
  WATCHDOG_FIELDS(
      hasGpuDriver,
      timeout,
      warnAfter,
      rescueTime,
      raises,
      timesIdleWaits,
      reportDir,
      intercepts,
      jobId,
      isUnderTorchrun,
      exits)
};

} // namespace watchdog
