#include "core/sample/activity.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <iterator>
#include <sstream>

#include "core/base/own_memory.h"
#include "core/base/process.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

bool isSelect(long call) {
#ifdef SYS_select
  if (call == SYS_select) {
    return true;
  }
#endif
  return call == SYS_pselect6;
}

std::string pathOfDescriptor(uintptr_t descriptor) {
  return linkTarget(cat("/proc/self/fd/", descriptor));
}

} // namespace

std::optional<SystemCall> systemCallAt(const std::string& folder) {
  const std::string line = readFile(folder + "/syscall");
  if (line.empty()) {
    return std::nullopt;
  }
  char* rest = nullptr;
  SystemCall call{std::strtol(line.c_str(), &rest, 10)};
  if (rest == line.c_str()) {
    return SystemCall{}; // The file holds just the word "running".
  }
  for (uintptr_t& argument : call.arguments) {
    argument = std::strtoul(rest, &rest, 16);
  }
  return call;
}

std::optional<uintptr_t> sleepsOn(const std::string& folder) {
  const auto call = systemCallAt(folder);
  if (!call) {
    return std::nullopt;
  }
  return call->number == SYS_futex && call->arguments[3] == 0 ? call->arguments[0] : 0;
}

bool isParked(int tid) {
  const auto address = sleepsOn(taskFolder(tid));
  return address ? *address != 0 : readStat(taskFolder(tid)).state == 'S';
}

std::optional<Millis> sleepEndsAt(const std::string& folder) {
  const auto [number, arguments] = systemCallAt(folder).value_or(SystemCall{});
  // After SIGSTOP, the kernel resumes the wait as restart_syscall, with the same arguments.
  if ((number != SYS_futex && number != SYS_restart_syscall) ||
      (arguments[1] & ~uintptr_t{FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME}) != FUTEX_WAIT_BITSET) {
    return std::nullopt;
  }
  // The timespec lies on the thread's stack, which may hold anything if the thread has since woken.
  const auto end = OwnMemory().read<timespec>(arguments[3]);
  if (!end || !isDuration(end->tv_nsec) || end->tv_sec < 0 || end->tv_sec > kNever / 1000) {
    return std::nullopt;
  }
  const Millis time = (end->tv_sec * 1000) + (end->tv_nsec / 1'000'000);
  return (arguments[1] & FUTEX_CLOCK_REALTIME) == 0
             ? time
             : time - (nanosBy(CLOCK_REALTIME) / 1'000'000) + steadyMillis();
}

bool canSeeSleeps() {
  const int sample = 0;
  return systemCallAt(taskFolder(gettid())) &&
         OwnMemory().read<int>(reinterpret_cast<uintptr_t>(&sample));
}

Activity activityAt(const std::string& folder) {
  const char state = readStat(folder).state;
  if (state == 'R' || state == 'D') {
    return state == 'R' ? Activity::Running : Activity::InDiskIo;
  }
  const auto seen = systemCallAt(folder);
  if (!seen || seen->number < 0) {
    return seen ? Activity::Running : Activity::Unknown;
  }
  const long call = seen->number;
  const uintptr_t first = seen->arguments[0];
  if (call == SYS_nanosleep || call == SYS_clock_nanosleep || (isSelect(call) && first == 0)) {
    return Activity::Asleep;
  }
  if (call == SYS_futex || call == SYS_flock || call == SYS_fcntl) {
    return Activity::OnLock;
  }
  if (call == SYS_wait4 || call == SYS_waitid) {
    return Activity::AwaitingChild;
  }
  // A prompt on a terminal calls select() on descriptor 0 alone.
  if ((call == SYS_read && first == 0) || (isSelect(call) && first == 1)) {
    return Activity::ReadingStdin;
  }
  return call == SYS_openat || call == SYS_fsync ? Activity::InDiskIo : Activity::InOtherIo;
}

std::vector<int> awaitedChildren(const std::string& folder) {
  const auto [call, arguments] = systemCallAt(folder).value_or(SystemCall{});
  if (call != SYS_wait4 && call != SYS_waitid) {
    return {};
  }
  const bool namesOne = call == SYS_wait4 || arguments[0] == P_PID;
  if (const auto pid = static_cast<int>(arguments[call == SYS_wait4 ? 0 : 1]);
      namesOne && pid > 0) {
    return {pid};
  }
  std::istringstream children(readFile(folder + "/children"));
  return {std::istream_iterator<int>(children), std::istream_iterator<int>()};
}

std::vector<std::string> heldFileLocks() {
  constexpr size_t kMostLocks = 8;
  std::vector<std::string> paths;
  // A rank can have thousands of descriptors and mostly has no lock, so check that first.
  if (!contains(readFile("/proc/locks"), cat(' ', getpid(), ' '))) {
    return paths;
  }
  for (const int descriptor : listIds("/proc/self/fdinfo")) {
    if (paths.size() < kMostLocks &&
        contains(readFile(cat("/proc/self/fdinfo/", descriptor)), "\nlock:")) {
      paths.push_back(pathOfDescriptor(descriptor));
    }
  }
  return paths;
}

std::string awaitedFileLock(int tid) {
  const auto [call, arguments] = systemCallAt(taskFolder(tid)).value_or(SystemCall{});
  const bool blocks = arguments[1] == F_SETLKW || arguments[1] == F_OFD_SETLKW;
  return call == SYS_flock || (call == SYS_fcntl && blocks) ? pathOfDescriptor(arguments[0]) : "";
}

} // namespace watchdog
