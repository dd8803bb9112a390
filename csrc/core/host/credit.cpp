#include "core/host/credit.h"

#include "core/base/hash.h"
#include "core/host/host.h"

namespace watchdog {

SiteId creditedSite(Recorder& recorder, const ThreadRecord& thread) {
  const SiteId own = processHost().currentSite(recorder.sites);
  const SiteId borrowed =
      thread.isAutograd ? recorder.backwardSite.load(std::memory_order_relaxed) : 0;
  if (own == 0 || borrowed == 0) {
    return own + borrowed;
  }
  return recorder.sites.intern(mix(mix(0, own), borrowed), [&] {
    Stack stack = recorder.sites.stack(own);
    const Stack outer = recorder.sites.stack(borrowed);
    stack.insert(stack.end(), outer.begin(), outer.end());
    return stack;
  });
}

} // namespace watchdog
