#include "core/sample/activity.h"

#include <sys/syscall.h>

#include <array>
#include <cstdlib>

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

} // namespace

std::optional<uintptr_t> sleepsOn(const std::string& folder) {
  const std::string line = readFile(folder + "/syscall");
  if (line.empty()) {
    return std::nullopt;
  }
  char* rest = nullptr;
  const long call = std::strtol(line.c_str(), &rest, 10);
  std::array<uintptr_t, 4> arguments{};
  for (uintptr_t& argument : arguments) {
    argument = std::strtoul(rest, &rest, 16);
  }
  return call == SYS_futex && arguments[3] == 0 ? arguments[0] : 0;
}

Activity activityAt(const std::string& folder) {
  const char state = readStat(folder).state;
  if (state == 'R' || state == 'D') {
    return state == 'R' ? Activity::Running : Activity::InDiskIo;
  }
  const std::string line = readFile(folder + "/syscall");
  char* rest = nullptr;
  const long call = std::strtol(line.c_str(), &rest, 10);
  if (rest == line.c_str()) {
    return line.starts_with("running") ? Activity::Running : Activity::Unknown;
  }
  const unsigned long first = std::strtoul(rest, nullptr, 16);
  if (call == SYS_nanosleep || call == SYS_clock_nanosleep || (isSelect(call) && first == 0)) {
    return Activity::Asleep;
  }
  if (call == SYS_futex || call == SYS_flock || call == SYS_fcntl) {
    return Activity::OnLock;
  }
  if (call == SYS_wait4 || call == SYS_waitid) {
    return Activity::AwaitingChild;
  }
  // A prompt on a terminal selects on descriptor 0 alone.
  if ((call == SYS_read && first == 0) || (isSelect(call) && first == 1)) {
    return Activity::ReadingStdin;
  }
  return call == SYS_openat || call == SYS_fsync ? Activity::InDiskIo : Activity::InOtherIo;
}

} // namespace watchdog
