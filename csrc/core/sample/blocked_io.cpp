#include "core/sample/blocked_io.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>

#include "core/base/detached.h"
#include "core/base/process.h"
#include "core/base/text.h"
#include "core/sample/activity.h"

namespace watchdog {
namespace {

// The first argument of these system calls is a file descriptor.
constexpr auto kCallsOnDescriptor = std::to_array<long>(
    {SYS_read, SYS_write, SYS_pread64, SYS_pwrite64, SYS_readv, SYS_writev, SYS_preadv, SYS_pwritev,
     SYS_fsync, SYS_fdatasync, SYS_getdents64, SYS_fstat, SYS_ftruncate, SYS_fallocate, SYS_flock,
     SYS_fcntl, SYS_sendfile, SYS_ioctl});
// The first two arguments of these system calls are a folder's descriptor and a path from there.
constexpr auto kCallsOnRelativePath = std::to_array<long>(
    {SYS_openat, SYS_newfstatat, SYS_statx, SYS_mkdirat, SYS_unlinkat, SYS_renameat, SYS_renameat2,
     SYS_faccessat, SYS_readlinkat});
// The first argument of these system calls is a path.
constexpr auto kCallsOnPath = std::to_array<long>({
    SYS_statfs,
    SYS_chdir,
    SYS_truncate,
#ifdef SYS_open
    SYS_open,
    SYS_stat,
    SYS_lstat,
    SYS_access,
    SYS_mkdir,
    SYS_rename,
    SYS_unlink,
    SYS_readlink,
#endif
});

struct Sleeper {
  int pid = 0;
  std::string folder; // This is the thread's folder under /proc.
  std::string description;
  uint64_t switches = 0; // The kernel has put the thread to sleep this often.
};

struct Mount {
  std::string source;
  std::string point;
  std::string type;

  bool isLocal() const {
    return source.starts_with("/dev/") || type == "overlay" || type == "tmpfs" || point == "/";
  }
};

uint64_t switchesOf(const std::string& folder) {
  return numberAfter(readFile(folder + "/status"), "\nvoluntary_ctxt_switches:", 10);
}

std::vector<Sleeper> findSleepers() {
  std::vector<Sleeper> sleepers;
  const auto consider = [&](int pid, int tid) {
    const std::string folder = cat("/proc/", pid, "/task/", tid);
    if (const ProcessStat stat = readStat(folder);
        stat.state == 'D' && !stat.name.starts_with("watchdog")) {
      const std::string other =
          cat(pid == os().pid() ? "thread " : "child process ", tid, " (", stat.name, ')');
      sleepers.push_back(
          {pid, folder, tid == os().pid() ? "the main thread" : other, switchesOf(folder)});
    }
  };
  for (const int tid : listIds("/proc/self/task")) {
    consider(os().pid(), tid);
  }
  for (const int pid : descendantsInSession()) {
    consider(pid, pid);
  }
  return sleepers;
}

// Reads a C string from the process's memory. The read may ask for too much, as it just stops at an
// unmapped page.
std::string stringAt(int pid, uintptr_t address) {
  std::array<char, PATH_MAX> text{};
  const iovec here{text.data(), text.size() - 1};
  const iovec there{reinterpret_cast<void*>(address), text.size() - 1};
  return process_vm_readv(pid, &here, 1, &there, 1, 0) > 0 ? text.data() : "";
}

// Returns the file that a system call is about. That is "" if the file cannot be named, and nothing
// if the call is not about a file.
std::optional<std::string> fileOf(int pid, const SystemCall& call) {
  const auto isAmong = [&](const auto& calls) {
    return std::ranges::count(calls, call.number) > 0;
  };
  const bool hasFolder = isAmong(kCallsOnRelativePath);
  const int descriptor = isAmong(kCallsOnPath) ? AT_FDCWD : static_cast<int>(call.arguments[0]);
  const std::string start = linkTarget(
      descriptor == AT_FDCWD ? cat("/proc/", pid, "/cwd") : cat("/proc/", pid, "/fd/", descriptor));
  if (hasFolder || isAmong(kCallsOnPath)) {
    const std::string path = stringAt(pid, call.arguments[hasFolder ? 1 : 0]);
    // An empty path, as fstat passes, stands for the descriptor itself.
    const bool isUnread = path.empty() && descriptor == AT_FDCWD;
    return isUnread ? "" : (std::filesystem::path(start) / path).string();
  }
  return isAmong(kCallsOnDescriptor) ? std::optional(start) : std::nullopt;
}

// Returns the mount that was made last at this path, if any.
std::optional<Mount> mountAt(const std::string& path, std::string_view table) {
  std::string escaped;
  for (const char letter : path) {
    escaped += letter == ' ' ? "\\040" : cat(letter);
  }
  std::optional<Mount> found;
  for (const std::string_view line : split(table, '\n')) {
    if (const auto fields = split(line, ' '); fields.size() > 2 && fields[1] == escaped) {
      found = Mount{cat(fields[0]), path, cat(fields[2])};
    }
  }
  return found;
}

// Symbolic links are followed only on local file systems, since a remote one may be the one that
// hangs.
Mount mountOf(const std::filesystem::path& file, std::string_view table, int linksLeft = 8) {
  Mount mount;
  std::filesystem::path walked;
  for (auto part = file.begin(); part != file.end(); ++part) {
    walked = (walked / *part).lexically_normal();
    if (const auto own = mountAt(walked, table)) {
      mount = *own;
    } else if (
        const std::string link = mount.isLocal() ? linkTarget(walked) : "";
        !link.empty() && linksLeft > 0) {
      std::filesystem::path rest = walked.parent_path() / link;
      std::for_each(std::next(part), file.end(), [&](const auto& each) { rest /= each; });
      return mountOf(rest.lexically_normal(), table, linksLeft - 1);
    }
  }
  return mount;
}

std::optional<HostEvidence> describeSleeper(const Sleeper& sleeper, Rank rank) {
  const auto call = systemCallAt(sleeper.folder);
  // A thread that sleeps outside any system call is in a page fault.
  const auto file = !call ? std::nullopt : call->number < 0 ? "" : fileOf(sleeper.pid, *call);
  if (!file) {
    return std::nullopt;
  }
  const Mount mount =
      file->starts_with('/') ? mountOf(*file, readFile("/proc/self/mounts")) : Mount{};
  const std::string place =
      !mount.point.empty() ? cat(" on ", mount.point, " (", mount.type, ", ", mount.source, ')')
      : call->number < 0   ? " for a page of a mapped file or of swap"
                           : "";
  return HostEvidence{
      .kind = "blocked_io",
      .device = printable(mount.point),
      .text = printable(
          cat(sleeper.description, " of rank ", rank, " is in uninterruptible I/O", place), 300)};
}

} // namespace

Evidence findBlockedIo(Rank rank) {
  std::vector<Sleeper> sleepers = findSleepers();
  pollUntil(kBlockedIoTime, [&] {
    std::erase_if(sleepers, [](const Sleeper& each) {
      return readStat(each.folder).state != 'D' || switchesOf(each.folder) != each.switches;
    });
    return sleepers.empty();
  });
  Evidence evidence;
  for (const Sleeper& sleeper : sleepers) {
    // One sleeper stands for all that wait for the same mount.
    if (const auto own = describeSleeper(sleeper, rank);
        own && std::ranges::count(evidence, own->device, &HostEvidence::device) == 0) {
      evidence.push_back(*own);
    }
  }
  return evidence;
}

} // namespace watchdog
