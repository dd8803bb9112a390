#pragma once

#include "core/record/recorder.h"

namespace watchdog {

// The thread and the site to which a call of this thread is credited. An autograd thread
// works for the one that called backward().
uint16_t creditedThread(Recorder& recorder, ThreadRecord& thread);
SiteId creditedSite(Recorder& recorder, const ThreadRecord& thread);

} // namespace watchdog
