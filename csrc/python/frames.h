#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/host/host.h"
#include "core/record/sites.h"

namespace watchdog {

// These functions read Python stacks without the GIL, which a hung process may never give up.

// Call this first, with the GIL. Returns canReadFrames(). `libraryFolders` hold no user code.
bool learnInterpreter(std::vector<std::string> libraryFolders);
// Returns whether our self-test found CPython's frames laid out as we expect, so we may read them.
bool canReadFrames();
bool isUserFile(std::string_view file);

// Registers a library's code object, which the caller must keep alive for ever.
void knowCode(uintptr_t address, KnownCode kind);
KnownCode kindOfCode(const void* address);

// Returns this thread's call site, or 0. It takes the GIL only if canReadFrames() is false.
SiteId currentSite(Sites& sites);

// Reads every Python thread of this process, and requires canReadFrames(). The threads keep
// running, so a stack may be cut short. Threads that are not in `inFull` may get fewer frames.
std::vector<Host::ThreadStack> readThreadStacks(const std::vector<uint64_t>& inFull);

// Returns a function that reads one thread's stack, and requires canReadFrames(). The function
// remembers the code that it has seen, which makes each read several times cheaper.
std::function<Stack()> stackReaderOf(uint64_t ident);

// Reads every thread through the public API, with the GIL. Returns nothing where that is unsafe.
std::optional<std::vector<Host::ThreadStack>> readThreadStacksWithGil();

// Reads the main thread of a forked or spawned DataLoader worker, and the sample that it loads.
std::optional<WorkerState> readWorker(int pid);

} // namespace watchdog
