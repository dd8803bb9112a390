#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/host/host.h"
#include "core/record/sites.h"

namespace watchdog {

// Reads Python stacks without the GIL, which a hung process may never give up.

// Call once, with the GIL, before the others. Files under `libraryFolders` are not the user's.
void learnInterpreter(std::vector<std::string> libraryFolders);
bool isUserFile(std::string_view file);

// With the GIL. The code object at this address must live for good.
void knowCode(uintptr_t address, KnownCode kind);
KnownCode kindOfCode(const void* address);

// Where the calling thread is, whether or not it holds the GIL; 0 if it runs no Python.
SiteId currentSite(Sites& sites);

// Every Python thread of this process. They keep running, so a stack may be cut short.
std::vector<Host::ThreadStack> readThreadStacks(const std::vector<uint64_t>& inFull);

// The main thread of a forked or spawned DataLoader worker, with its pid, stack and sample.
std::optional<WorkerState> readWorker(int pid);

} // namespace watchdog
