#pragma once

#include "core/record/lane.h"

namespace watchdog {

// Returns the groups that the verdict names. If aborting those would spoil the GPU's queued work,
// every other group with a call on the GPU is added, as are groups that share one abort.
Lanes lanesFailedBy(const Verdict& verdict, const Lanes& all);

bool needAbort(const Lanes& failed);
// Returns whether aborting these groups lets work that is queued on the GPU run on garbage.
bool abortSpoilsDevice(const Lanes& failed);
// Returns whether this rank made the mismatched call, which may have left wrong values.
bool hasMadeMismatchedCall(const Verdict& verdict, const Lanes& failed);
// Returns whether the GPU has a call whose peers we cannot warn, and which an abort would spoil.
bool hasCallToUntoldPeer(const Lanes& all);

// Returns how much longer the job would have lived without the watchdog.
Millis timeUntilTorchFails(const Verdict& verdict, const Lanes& failed, const Lanes& all);

} // namespace watchdog
