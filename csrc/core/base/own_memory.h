#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <optional>

#include "core/base/descriptor.h"

namespace watchdog {

// Reads memory that another thread may free at any moment. A bad address is an error, not a crash.
class OwnMemory {
 public:
  template <typename Value>
  std::optional<Value> read(uintptr_t address) const {
    Value value{};
    const ssize_t size = pread(file_.get(), &value, sizeof value, static_cast<off_t>(address));
    return size == sizeof value ? std::optional(value) : std::nullopt;
  }

 private:
  Descriptor file_{[] { return open("/proc/self/mem", O_RDONLY | O_CLOEXEC); }};
};

} // namespace watchdog
