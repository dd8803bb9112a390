#pragma once

#include "core/record/lane.h"

namespace watchdog {

// Which of this rank's lanes a verdict fails, and what that does to its tensors.

// The lanes that the verdict names. An abort adds all in which the same GPU still has a call.
Lanes lanesFailedBy(const Verdict& verdict, const Lanes& all);

bool needAbort(const Lanes& failed);
// Whether aborting them lets work that is queued on the GPU run on garbage.
bool abortSpoilsDevice(const Lanes& failed);
// Whether this rank has made the mismatched call, which may have completed with wrong values.
bool hasMadeMismatchedCall(const Verdict& verdict, const Lanes& failed);
// Whether the GPU has a call that no verdict can fail, and that would pass garbage to its peers.
bool hasCallToUntoldPeer(const Lanes& all);

// For how much longer the job would have lived without the watchdog.
Millis timeUntilTorchFails(const Verdict& verdict, const Lanes& failed, const Lanes& all);

} // namespace watchdog
