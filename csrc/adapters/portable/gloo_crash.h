#pragma once

#include <memory>

#include "core/record/recorder.h"

namespace watchdog {

// Gloo answers a message of the wrong size with std::terminate on its own thread, before any rank
// can say why. Our handler parks that thread instead, if a verdict follows.
void catchGlooCrashes(const std::shared_ptr<Recorder>& recorder);
void stopCatchingGlooCrashes();

// A failed group is going away. A message of the wrong size may still be on its way to it.
void noteGlooRetired();

// How many threads have been parked. Each holds locks and buffers for ever, so whatever might need
// them must be leaked: that is any group that existed at the time.
int glooWedges();

} // namespace watchdog
