#pragma once

#include <memory>

#include "record/recorder.h"

namespace watchdog {

// Gloo answers a message of the wrong size with std::terminate on its own thread, before any rank
// can say why. Our handler parks that thread instead, if a verdict follows.
void catchGlooCrashes(const std::shared_ptr<Recorder>& recorder);
void stopCatchingGlooCrashes();

// A parked thread holds locks and buffers for ever. Whatever might need them must be leaked.
bool isGlooWedged();

} // namespace watchdog
