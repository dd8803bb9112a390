#include "core/base/fault.h"

#include <atomic>
#include <stdexcept>

#include "core/base/hash.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

std::atomic<bool> faulted;
std::atomic<uint64_t> injected;

} // namespace

void reportFault(std::string_view where, std::string_view what) {
  if (!faulted.exchange(true)) {
    writeToStderr(
        cat("watchdog: internal error in ", where, " (", printable(what), "); it is now off\n"));
  }
}

bool hasFaulted() {
  return faulted.load(std::memory_order_relaxed);
}

void clearFault() {
  faulted = false;
}

void injectFault(std::string_view thread) {
  injected = mixText(1, thread);
}

void failIfInjected(std::string_view thread) {
  const uint64_t wanted = injected.load(std::memory_order_relaxed);
  if (wanted != 0 && wanted == mixText(1, thread)) {
    injected = 0;
    throw std::runtime_error("injected fault");
  }
}

} // namespace watchdog
