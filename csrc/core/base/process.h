#pragma once

#include <pthread.h>

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/os.h"

namespace watchdog {

struct ProcessStat {
  std::string name;
  char state = 0; // This is the letter that ps shows, or 0 if there is no such process.
  int parent = 0;
  bool hasTerminal = false;
};

// `folder` is /proc/PID or /proc/PID/task/TID.
ProcessStat readStat(const std::string& folder);

std::string taskFolder(int tid);

int tidOf(pthread_t thread);

// Returns whether a debugger such as gdb has stopped the process, and somebody can type into it.
bool isHeldByAttendedTracer(int pid);

std::string linkTarget(const std::string& path);

// Returns the status that waitpid would give for a dying or zombie process, and 0 for any other.
int exitStatusOf(int pid);

// Says how long a thread has run, and has waited for a CPU. Both are 0 if the kernel does not say.
struct CpuTime {
  Micros ran = 0;
  Micros starved = 0;
};
CpuTime cpuTimeAt(const std::string& folder);

// Returns how long the main thread has waited for a CPU in all, or 0 if the kernel does not say.
int64_t starvedMillis();

// Two processes that get the same number read the same steady clock.
uint64_t steadyClockId();

inline std::vector<int> listIds(const std::string& folder) {
  return os().listIds(folder);
}

// Returns the pids of this process's descendants, except those in a session of their own.
std::vector<int> descendantsInSession();

inline uint64_t randomNumber() {
  return os().randomNumber();
}

} // namespace watchdog
