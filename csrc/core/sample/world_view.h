#pragma once

#include "core/coordinator/messages.h"

namespace watchdog {

// A process may be in several communicators with separate ranks ("worlds"). Two may use the same id
// for a group, so within the process the world's id is mixed into it.

// Trims a status for the coordinator of `world`. Waits in other worlds keep little more than their
// call, group name and age.
void confineTo(WorldId world, Status& status);

void takeIn(WorldId world, Inquiry& inquiry);
void takeIn(WorldId world, Verdict& verdict);

// Converts a group's id from the one on the wire to the one in this process, or back.
inline LaneId translated(WorldId world, LaneId lane) {
  return lane != 0 ? lane ^ world : 0;
}

} // namespace watchdog
