#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/record/lane.h"

namespace watchdog {

struct Runtime;

// The end of a group or a world, on the thread that destroys it. These are called with the GIL, and
// do nothing while the watchdog is off.

// Returns the regions to leave once the group of these lanes is shut down.
std::vector<WaitId> announceShutdown(Lanes lanes, bool wholeWorld);
// Whether the shutdown must still wait for calls in flight.
bool isDraining(const Lanes& lanes);
// The report of the verdict that has ended that wait, as JSON. The rank would outrun its signal.
std::optional<std::string> takeFailure(const Lanes& lanes);

// A rank that destroys the default world while an exception is on its way out stays in the channel,
// so that it can still tell the others if that exception ends it.
void closeWorld(bool destroyed);
// Such a rank has survived, and is about to open a new world. This is called without the GIL.
void leaveDestroyedWorld(const Runtime& runtime);

} // namespace watchdog
