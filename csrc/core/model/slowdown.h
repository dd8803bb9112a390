#pragma once

#include <string>

#include "core/model/call.h"

namespace watchdog {

enum class SlowCause : uint8_t { Loader, Garbage, Compiler, Cpu, Gpu, Code, Last = Code };

// A Slowdown is one reason for which ranks keep waiting, on whichever ranks it occurs.
struct Slowdown {
  SlowCause cause = SlowCause::Code;
  RankSet ranks; // These ranks are late.
  RankSet waitingRanks;
  uint16_t permille = 0; // The waiting ranks lose this many thousandths of their time.
  Stack stack; // The first frame has line 0 if no single line of its function accounts for it.
  bool isInWorker = false; // The stack is that of a DataLoader worker.
  bool isSharedWork = false; // The waiting ranks run the same code, only faster.
  std::string text;

  // Says whether hardware may be the cause, in which case it is a separate slowdown on other ranks.
  bool isOfMachine() const {
    return cause == SlowCause::Cpu || cause == SlowCause::Gpu;
  }
  WATCHDOG_FIELDS(cause, ranks, waitingRanks, permille, stack, isInWorker, isSharedWork, text)
};

} // namespace watchdog
