#pragma once

#include <string>

#include "core/model/call.h"

namespace watchdog {

// A rank sends this checksum of a DDP model's parameters only if its optimizer has updated them
// with no collective that could have reduced their gradients, so that the replicas may differ.
struct ReplicaChecksum {
  uint64_t key = 0; // Ranks have the same key for the same parameters after the same step.
  uint64_t checksum = 0;
  std::string model; // This is the name of the wrapped module's class.
  uint64_t steps = 0; // This many steps in a row have had no reduction.
  Stack stack; // The optimizer's step() was called from here.
  WATCHDOG_FIELDS(key, checksum, model, steps, stack)
};

} // namespace watchdog
