#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace watchdog {

// What the kernel says of a process or a thread.
struct ProcessStat {
  std::string name;
  char state = 0; // as in ps; 0 if there is no such process
  int parent = 0;
};

// `folder` is /proc/PID or /proc/PID/task/TID.
ProcessStat readStat(const std::string& folder);

// As waitpid would give it, of a process that is ending or has not been reaped; else 0.
int exitStatusOf(int pid);

// How long the main thread has been ready to run but without a core. 0 if the kernel does not say.
int64_t starvedMillis();

// The numbered entries of a folder under /proc.
std::vector<int> listIds(const std::string& folder);

std::string hostName();

// Equal for two processes if and only if they can see each other's pids.
uint64_t pidSpace();

uint64_t randomNumber();

} // namespace watchdog
