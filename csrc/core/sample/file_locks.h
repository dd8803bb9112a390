#pragma once

#include <string>
#include <vector>

namespace watchdog {

// Locks taken with flock or fcntl, as the kernel tells them. Reading these may block.

// The paths of some files that this process has locked.
std::vector<std::string> heldFileLocks();

// The path of the file whose lock this thread of ours is blocked on; empty if there is none.
std::string awaitedFileLock(int tid);

} // namespace watchdog
