#include "core/deliver/retire.h"

#include "core/base/detached.h"

namespace watchdog {

void retire(const std::vector<std::shared_ptr<Lane>>& lanes) {
  auto left = std::make_shared<std::atomic<size_t>>(lanes.size());
  for (const auto& lane : lanes) {
    if (lane->hasFailed()) {
      startDetached("watchdog-abort", [lane, left] {
        lane->retire();
        --*left;
      });
    } else {
      lane->retire();
      --*left;
    }
  }
  pollUntil(4000, [&] { return *left == 0; });
}

} // namespace watchdog
