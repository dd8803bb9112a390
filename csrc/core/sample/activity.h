#pragma once

#include <optional>
#include <string>

#include "core/model/snapshot.h"

namespace watchdog {

// What the kernel says a thread is doing. `folder` is its folder under /proc.
Activity activityAt(const std::string& folder);

// The address of the futex on which the thread sleeps with no timeout, unlike one that waits for
// the GIL. 0 if it does anything else, and nothing if the kernel does not say.
std::optional<uintptr_t> sleepsOn(const std::string& folder);

// Whether the thread sleeps until another thread wakes it.
bool isParked(int tid);

// The steady time at which the thread's wait on a condition variable times out. Nothing if it is in
// no such wait, or if the kernel does not say.
std::optional<Millis> sleepEndsAt(const std::string& folder);

// Whether sleepEndsAt can work here. Some sandboxes, such as gVisor, do not show system calls.
bool canSeeSleeps();

} // namespace watchdog
