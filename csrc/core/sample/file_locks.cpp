#include "core/sample/file_locks.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "core/base/process.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

std::string pathOf(unsigned long descriptor) {
  std::array<char, 512> path{};
  const ssize_t size =
      readlink(cat("/proc/self/fd/", descriptor).c_str(), path.data(), path.size());
  return size > 0 ? std::string(path.data(), size) : "";
}

} // namespace

std::vector<std::string> heldFileLocks() {
  constexpr size_t kMostLocks = 8;
  std::vector<std::string> paths;
  // A rank can have thousands of descriptors, and mostly has no lock.
  if (!contains(readFile("/proc/locks"), cat(' ', getpid(), ' '))) {
    return paths;
  }
  for (const int descriptor : listIds("/proc/self/fdinfo")) {
    if (paths.size() < kMostLocks &&
        contains(readFile(cat("/proc/self/fdinfo/", descriptor)), "\nlock:")) {
      paths.push_back(pathOf(descriptor));
    }
  }
  return paths;
}

std::string awaitedFileLock(int tid) {
  const std::string line = readFile(cat("/proc/self/task/", tid, "/syscall"));
  char* rest = nullptr;
  const long call = std::strtol(line.c_str(), &rest, 10);
  const unsigned long descriptor = std::strtoul(rest, &rest, 16);
  const unsigned long command = std::strtoul(rest, nullptr, 16);
  const bool locks =
      call == SYS_flock || (call == SYS_fcntl && (command == F_SETLKW || command == F_OFD_SETLKW));
  return locks ? pathOf(descriptor) : "";
}

} // namespace watchdog
