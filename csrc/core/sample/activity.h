#pragma once

#include <array>
#include <optional>
#include <string>

#include "core/model/snapshot.h"

namespace watchdog {

struct SystemCall {
  long number = -1; // The number is -1 if the thread is in no system call.
  std::array<uintptr_t, 4> arguments{};
};

// Returns nothing if the kernel does not show the thread's system call.
std::optional<SystemCall> systemCallAt(const std::string& folder);

// Returns what the kernel says that a thread is doing. `folder` is the thread's folder under /proc.
Activity activityAt(const std::string& folder);

// Returns the address of the futex on which the thread sleeps with no timeout, which rules out a
// wait for the GIL. Returns 0 if it does anything else, and nothing if the kernel does not say.
std::optional<uintptr_t> sleepsOn(const std::string& folder);

// Says whether the thread sleeps until another thread wakes it.
bool isParked(int tid);

// Returns the steadyMillis() at which the thread's wait on a condition variable times out, if the
// kernel shows that.
std::optional<Millis> sleepEndsAt(const std::string& folder);

// Says whether sleepEndsAt can work here. Some sandboxes, such as gVisor, hide system calls.
bool canSeeSleeps();

// Returns the children for whose end the thread waits in the kernel. `folder` is a task's folder.
std::vector<int> awaitedChildren(const std::string& folder);

// Returns the paths of some files that this process has locked with flock or fcntl. This may block.
std::vector<std::string> heldFileLocks();
std::string awaitedFileLock(int tid);

} // namespace watchdog
