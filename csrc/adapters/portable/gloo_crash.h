#pragma once

#include <memory>

#include "core/record/recorder.h"

namespace watchdog {

// Gloo answers a message of the wrong size with std::terminate on its own thread, before any rank
// can say why. Our handler puts that thread to sleep for good, if a verdict comes soon enough.
void catchGlooCrashes(const std::shared_ptr<Recorder>& recorder);
void stopCatchingGlooCrashes();

// Call this when a failed group is destroyed. A message of the wrong size may yet arrive, so for
// the next kVerdictPatience the handler puts Gloo's thread to sleep without a new verdict.
void noteGlooRetired();

// Returns how many of Gloo's threads our handler has put to sleep. Each holds locks and buffers for
// ever, so any group that existed at the time must be leaked.
int glooWedges();

} // namespace watchdog
