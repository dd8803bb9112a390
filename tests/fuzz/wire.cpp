// The target for libFuzzer. `make fuzz` runs it.
#include "conversation.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  watchdog::fuzz::Listener().hear({reinterpret_cast<const char*>(data), size});
  return 0;
}
