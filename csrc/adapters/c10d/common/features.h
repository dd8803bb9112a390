#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace watchdog {

// The parts of the watchdog that need private names of torch's. See torch_private.h.
enum class Feature : uint8_t { Calls, Gloo, LegacyNccl, Nccl2, TimeoutDump, LateTransfers };

// Only while the extension is being loaded. Returns false.
bool noteMissing(Feature feature, const char* name);

bool isAvailable(Feature feature);

// Each name that this torch lacks, and what that costs.
std::vector<std::pair<std::string, std::string>> missingNames();

} // namespace watchdog
