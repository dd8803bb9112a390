#include "core/base/process.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <map>

#include "core/base/hash.h"
#include "core/base/text.h"

namespace watchdog {

ProcessStat readStat(const std::string& folder) {
  const std::string line = readFile(folder + "/stat");
  const size_t open = line.find('(');
  const size_t close = line.rfind(')');
  if (open == std::string::npos || close == std::string::npos || close + 4 >= line.size()) {
    return {};
  }
  // After the name come the state, the parent, the process group, the session and the terminal.
  const auto fields = split(std::string_view(line).substr(close + 2), ' ');
  return {
      .name = line.substr(open + 1, close - open - 1),
      .state = line[close + 2],
      .parent = static_cast<int>(std::strtol(&line[close + 4], nullptr, 10)),
      .hasTerminal = fields.size() > 4 && fields[4] != "0"};
}

std::string taskFolder(int tid) {
  return cat("/proc/self/task/", tid);
}

// The kernel names a thread's CPU clock by the complement of its id, above three bits of flags.
int tidOf(pthread_t thread) {
  clockid_t clock = 0;
  return pthread_getcpuclockid(thread, &clock) == 0 ? ~(clock >> 3) : 0;
}

std::string linkTarget(const std::string& path) {
  std::array<char, 4096> target{};
  return readlink(path.c_str(), target.data(), target.size() - 1) < 0 ? "" : target.data();
}

bool isHeldByAttendedTracer(int pid) {
  const uint64_t tracerPid = numberAfter(readFile(cat("/proc/", pid, "/status")), "TracerPid:", 10);
  if (readStat(cat("/proc/", pid)).state != 't' || tracerPid == 0) {
    return false;
  }
  const std::string tracer = cat("/proc/", tracerPid);
  const std::string input = linkTarget(tracer + "/fd/0");
  if (input.empty()) {
    // The tracer's descriptors are hidden from us, as under sudo.
    return readStat(tracer).hasTerminal;
  }
  const bool isAtTerminal = (input.starts_with("/dev/pts/") || input.starts_with("/dev/tty")) &&
                            !input.ends_with("(deleted)");
  // A debugger without a terminal has a user if an editor drives it, or if it is like gdbserver.
  return isAtTerminal || contains(readFile(tracer + "/cmdline"), "--interpreter") ||
         readStat(tracer).name.ends_with("server");
}

int exitStatusOf(int pid) {
  constexpr size_t kPlaceAfterName = 50;
  const std::string line = readFile(cat("/proc/", pid, "/stat"));
  const auto fields = split(std::string_view(line).substr(line.rfind(')') + 1), ' ');
  return fields.size() > kPlaceAfterName
             ? static_cast<int>(std::strtol(cat(fields[kPlaceAfterName]).c_str(), nullptr, 10))
             : 0;
}

CpuTime cpuTimeAt(const std::string& folder) {
  // The file gives the time spent running and then the time spent waiting, in nanoseconds.
  const std::string times = readFile(folder + "/schedstat");
  char* rest = nullptr;
  const int64_t ran = std::strtoll(times.c_str(), &rest, 10);
  return {ran / 1000, std::strtoll(rest, nullptr, 10) / 1000};
}

int64_t starvedMillis() {
  return cpuTimeAt("/proc/self").starved / kMicrosPerMilli;
}

uint64_t steadyClockId() {
  return mixText(os().pidSpace(), readFile("/proc/self/timens_offsets"));
}

std::vector<int> descendantsInSession() {
  const int session = getsid(0);
  std::multimap<int, int> children;
  for (const int pid : listIds("/proc")) {
    if (getsid(pid) == session) {
      children.emplace(readStat(cat("/proc/", pid)).parent, pid);
    }
  }
  std::vector<int> found{getpid()};
  for (size_t at = 0; at < found.size(); ++at) {
    while (const auto child = children.extract(found[at])) {
      found.push_back(child.mapped());
    }
  }
  return {found.begin() + 1, found.end()};
}

} // namespace watchdog
