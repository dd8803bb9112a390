#pragma once

#include "core/record/recorder.h"

namespace watchdog {

// This and creditedSite() return the thread and the stack under which a call is reported. A call
// from an autograd thread is reported under the caller of backward().
inline uint16_t creditedThread(Recorder& recorder, ThreadRecord& thread) {
  if (thread.isAutograd) {
    thread.actsAs.store(
        recorder.backwardThread.load(std::memory_order_relaxed), std::memory_order_relaxed);
  }
  const uint16_t employer = thread.actsAs.load(std::memory_order_relaxed);
  return employer != 0 ? employer : thread.id;
}
SiteId creditedSite(Recorder& recorder, const ThreadRecord& thread);

} // namespace watchdog
