#pragma once

#include <cstdint>
#include <string>

#include "core/model/fields.h"

namespace watchdog {

// Where the kernel has counted an out-of-memory kill.
enum class MemoryKill : uint8_t { None, InCgroup, OnHost, Last = OnHost };

// How a rank was killed, as a neighbour on its host saw it.
struct Death {
  int32_t signal = 0; // 0 if unknown, or if it has ended in another way
  MemoryKill memoryKill = MemoryKill::None;
  std::string reportPath; // if the neighbour has announced it already
  bool isPosted = false; // and has a webhook
  bool isSeen = false; // the neighbour has seen the process end
  WATCHDOG_FIELDS(signal, memoryKill, reportPath, isPosted, isSeen)
};

} // namespace watchdog
