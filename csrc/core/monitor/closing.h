#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/record/lane.h"

namespace watchdog {

struct Runtime;

// Call these with the GIL, from the thread that destroys a group. They do nothing after disable().

// Has the rank's last calls compared with its peers', before it destroys its groups or exits. If
// they differ, returns the report as JSON for the caller to raise.
std::optional<std::string> compareLastCalls();

// Tells the peers that this process group is shutting down. Returns the waits that the caller must
// end with Recorder::leave() afterwards.
std::vector<WaitId> announceShutdown(Lanes lanes, bool wholeWorld);
// Returns whether the shutdown must still wait for unfinished calls.
bool isDraining(const Lanes& lanes);
// If a verdict has failed this group, returns its report as JSON for the caller to raise. A signal
// would come too late, because the shutdown is about to return.
std::optional<std::string> takeFailure(const Lanes& lanes);

// Closes the default group's lanes and disconnects from its ranks. A rank that destroys the group
// while an exception propagates stays connected, to tell them if that exception ends it.
void closeWorld(bool destroyed);
// Disconnects from the peers of a default group that was destroyed during an exception, once the
// job has survived that and makes a new one. This is called without the GIL.
void leaveDestroyedWorld(const Runtime& runtime);

} // namespace watchdog
