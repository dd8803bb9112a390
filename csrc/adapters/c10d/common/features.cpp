#include "adapters/c10d/common/features.h"

#include <algorithm>
#include <array>

namespace watchdog {
namespace {

constexpr auto kCosts = std::to_array<const char*>({
    "no call is watched",
    "calls on Gloo are not watched",
    "calls on the older NCCL backend are not watched",
    "calls on nccl2 are not watched",
    "Flight Recorder's dump is not written at a verdict",
    "after a late enable(), sends and receives on nccl2 are not counted",
});

std::vector<std::pair<Feature, const char*>>& missing() {
  static auto* const names = new std::vector<std::pair<Feature, const char*>>;
  return *names;
}

} // namespace

bool noteMissing(Feature feature, const char* name) {
  missing().emplace_back(feature, name);
  return false;
}

bool isAvailable(Feature feature) {
  return std::none_of(
      missing().begin(), missing().end(), [&](const auto& each) { return each.first == feature; });
}

std::vector<std::pair<std::string, std::string>> missingNames() {
  std::vector<std::pair<std::string, std::string>> names;
  for (const auto& [feature, name] : missing()) {
    names.emplace_back(name, kCosts.at(static_cast<size_t>(feature)));
  }
  return names;
}

} // namespace watchdog
