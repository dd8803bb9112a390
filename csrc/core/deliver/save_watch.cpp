#include "core/deliver/save_watch.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <utility>

#include "core/base/detached.h"
#include "core/base/hash.h"
#include "core/base/process.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

// A file that may be a log or a database shows progress by growing this many 512-byte blocks.
constexpr blkcnt_t kBlocksOfProgress = 1024;

// Returns whether the file ends in lines of text, as a log does and a checkpoint does not.
bool endsLikeALog(const std::string& path, off_t size) {
  std::array<char, 4096> buffer{};
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const off_t from = std::max<off_t>(0, size - std::ssize(buffer));
  const ssize_t count = fd >= 0 ? pread(fd, buffer.data(), buffer.size(), from) : 0;
  if (fd >= 0) {
    close(fd);
  }
  const std::string_view tail(buffer.data(), std::max<ssize_t>(count, 0));
  const auto isBinary = [](unsigned char byte) { return byte < '\a'; };
  return tail.find_first_of("\n\r") != std::string_view::npos &&
         std::ranges::none_of(tail, isBinary);
}

// Closing any descriptor of a file drops this process's POSIX locks on it. A file that is open for
// reading too may be a database, which takes such locks at any moment.
bool isSafeToOpen(int flags, const struct stat& file, std::string_view locks) {
  const auto isOfFile = [&](std::string_view line) {
    return contains(line, " POSIX ") && contains(line, cat(':', file.st_ino, ' '));
  };
  return (flags & O_ACCMODE) == O_WRONLY && std::ranges::none_of(split(locks, '\n'), isOfFile);
}

// Returns the descriptors that a thread is writing or flushing right now. On a network file system,
// one such call can take minutes.
std::set<int> descriptorsBeingWritten() {
  constexpr std::array kWrites{SYS_write, SYS_writev, SYS_pwrite64, SYS_fsync, SYS_fdatasync};
  std::set<int> descriptors;
  for (const int tid : listIds("/proc/self/task")) {
    const std::string line = readFile(cat("/proc/self/task/", tid, "/syscall"));
    char* rest = nullptr;
    const long call = std::strtol(line.c_str(), &rest, 10);
    if (rest != line.c_str() && std::ranges::count(kWrites, call) > 0) {
      descriptors.insert(static_cast<int>(std::strtol(rest, nullptr, 16)));
    }
  }
  return descriptors;
}

struct OpenFile {
  std::string link; // This is the descriptor's link under /proc.
  int flags = -1;
  bool isInKernel = false;
};

// Lists the open files of this process and its children, but not of services in another session.
std::vector<OpenFile> openFiles() {
  std::vector<OpenFile> all;
  const std::set<int> inKernel = descriptorsBeingWritten();
  for (const int fd : listIds("/proc/self/fd")) {
    if (fd > STDERR_FILENO) {
      all.push_back({cat("/proc/self/fd/", fd), fcntl(fd, F_GETFL), inKernel.contains(fd)});
    }
  }
  const std::array ownOutputs{linkTarget("/proc/self/fd/1"), linkTarget("/proc/self/fd/2")};
  for (const int pid : descendantsInSession()) {
    for (const int fd : listIds(cat("/proc/", pid, "/fd"))) {
      const std::string link = cat("/proc/", pid, "/fd/", fd);
      const std::string target = linkTarget(link);
      if (!target.starts_with('/') || target.starts_with("/dev/") ||
          std::ranges::count(ownOutputs, target) > 0) {
        continue;
      }
      constexpr std::string_view kLabel = "flags:";
      const std::string info = readFile(cat("/proc/", pid, "/fdinfo/", fd));
      if (const size_t at = info.find(kLabel); at != std::string::npos) {
        all.push_back({link, static_cast<int>(std::strtol(&info[at + kLabel.size()], nullptr, 8))});
      }
    }
  }
  return all;
}

// The frames of our own signal handler are left out, as they are no sign that a save has moved.
uint64_t keyOutsideHandler(const Stack& stack) {
  const auto handler =
      std::ranges::find(stack.rbegin(), stack.rend(), "_raise_verdict", &Frame::function);
  return stackKey({handler.base(), stack.end()});
}

// Stores `value` under `key` in `after`, and returns when it last changed. That is `ifNew` for a
// key that `before` lacks.
template <typename Changes>
Millis lastChange(
    const Changes& before, Changes& after, uint64_t key, uint64_t value, Millis ifNew, Millis now) {
  const auto known = before.find(key);
  const Millis at = known == before.end()          ? ifNew
                    : known->second.value == value ? known->second.at
                                                   : now;
  after[key] = {value, at};
  return at;
}

} // namespace

// Returns whether the main thread has written anything lately, by the kernel's count, and is in no
// call or GPU wait. At the first look it counts as writing for kTimeToShowProgress.
bool SaveWatch::isMainThreadWriting(Millis now) {
  const auto waits = [&](const auto& thread) {
    return thread->ident == host_.mainThread() &&
           (thread->blockedOn != 0 || thread->gpuWaits % 2 == 1);
  };
  const std::string counts = readFile(cat("/proc/self/task/", os().pid(), "/io"));
  const auto lines = split(counts, '\n');
  const uint64_t written = lines.size() > 1 ? mixText(0, lines[1]) : 0;
  const Changes before = std::exchange(mainWrites_, {});
  const Millis wroteAt = lastChange(
      before, mainWrites_, 0, written, now - kDoubtfulStuckAfter + kTimeToShowProgress, now);
  return now - wroteAt < kDoubtfulStuckAfter && std::ranges::none_of(recorder_->threads(), waits);
}

// Describes a file that looks like a checkpoint being written, if there is one. `slowText` gets
// the same for a text file that has just changed, however little.
std::string SaveWatch::growingFile(Millis now, std::string& slowText) {
  const Changes before = std::exchange(files_, {});
  const std::string locks = readFile("/proc/locks");
  std::string found;
  for (const auto& [link, flags, isInKernel] : openFiles()) {
    struct stat file = {};
    if (flags < 0 || (flags & O_ACCMODE) == O_RDONLY || (flags & (O_APPEND | O_NONBLOCK)) != 0 ||
        stat(link.c_str(), &file) != 0 || !S_ISREG(file.st_mode) || file.st_nlink == 0) {
      continue;
    }
    const Millis modified = (file.st_mtim.tv_sec * 1000) + (file.st_mtim.tv_nsec / 1'000'000);
    const Millis age = std::abs((nanosBy(CLOCK_REALTIME) / 1'000'000) - modified);
    const bool mayRead = isSafeToOpen(flags, file, locks);
    const bool isText = mayRead && endsLikeALog(link, file.st_size);
    const bool mustGrow = isText || (!mayRead && now - watchingSince_ >= kBenefitOfDoubt);
    const uint64_t progress =
        mustGrow ? file.st_blocks / kBlocksOfProgress : mix(file.st_size, modified);
    // A large text file that has just been written gets a moment to show how fast it grows.
    const Millis headStart = isText && progress > 0 ? age + kTimeToShowProgress : kBenefitOfDoubt;
    const Millis changedAt = lastChange(
        before, files_, mix(file.st_dev, file.st_ino), progress,
        now - (isText     ? headStart
               : mustGrow ? kSaveStuckAfter
                          : age),
        now);
    // A checkpoint's last flush adds no blocks, but a database flushes small files constantly.
    const bool isFlushing =
        isInKernel && (!mustGrow || (progress > 0 && now - changedAt < kBenefitOfDoubt));
    const bool isSurelySave = mayRead && !isText && file.st_size > 0;
    if (isFlushing || now - changedAt < (isSurelySave ? kSaveStuckAfter : kDoubtfulStuckAfter)) {
      found = cat("writing ", printable(linkTarget(link)));
    } else if (isText && age < kDoubtfulStuckAfter) {
      slowText = cat("writing ", printable(linkTarget(link)));
    }
  }
  return found;
}

void SaveWatch::look() {
  const Millis now = steadyMillis();
  if (now - std::exchange(lastLookAt_, now) >= kSaveStuckAfter) {
    watchingSince_ = now;
  }
  const auto records = recorder_->threads();
  const bool isDeviceBusy = std::ranges::any_of(recorder_->lanes(), &Lane::isBusyOnStream);
  const Changes threadsBefore = std::exchange(threads_, {});
  const Changes copiesBefore = std::exchange(copies_, {});
  std::string found;
  std::string slowText;
  size_t savers = 0;
  size_t blockedSavers = 0;
  for (const auto& [ident, stack] : host_.stacks({host_.mainThread()})) {
    const auto saving = std::ranges::find(stack, KnownCode::Saves, &Frame::known);
    if (saving == stack.end()) {
      continue;
    }
    ++savers;
    const auto record = std::ranges::find_if(
        records, [own = ident](const auto& each) { return each->alive && each->ident == own; });
    const uint64_t copies = record != records.end() ? (*record)->gpuWaits.load() : 0;
    const bool isCopyStuck =
        now - lastChange(copiesBefore, copies_, ident, copies, now, now) >= kLongestCopy &&
        copies % 2 == 1 && isDeviceBusy;
    const Millis movedAt = lastChange(
        threadsBefore, threads_, ident, mix(keyOutsideHandler(stack), copies),
        now - kSaveStuckAfter + kTimeToShowProgress, now);
    if (isCopyStuck || (record != records.end() && (*record)->blockedOn != 0)) {
      ++blockedSavers;
    } else if (now - std::max(movedAt, host_.saveProgressedAt.load()) < kSaveStuckAfter) {
      found = cat("in ", saving->function, "()");
    }
  }
  // The file of a save that waits for the failed call is not going to grow.
  if (savers == 0 || blockedSavers < savers) {
    const std::string file = growingFile(now, slowText);
    found = file.empty() ? found : file;
    if (!found.empty()) {
      lastSeenAt_ = now;
    } else if (now - std::max(lastSeenAt_, host_.saveProgressedAt.load()) < kBetweenFiles) {
      found = "between two files";
    }
  }
  const bool isMainWriting = isMainThreadWriting(now);
  const std::lock_guard lock(mutex_);
  found_ = found;
  slowText_ = isMainWriting ? slowText : "";
  answeredAt_ = steadyMillis();
  lookingSince_ = kNever;
  ++answers_;
}

void SaveWatch::startLook() {
  std::unique_lock lock(mutex_);
  if (lookingSince_ == kNever) {
    lookingSince_ = steadyMillis();
    lock.unlock();
    startDetached("watchdog-look", [self = shared_from_this()] { self->look(); });
  }
}

phases::Saves SaveWatch::poll(bool withSlowText) {
  std::unique_lock lock(mutex_);
  const Millis now = steadyMillis();
  const Millis age = now - answeredAt_;
  const bool wasFound = !found_.empty() || (withSlowText && !slowText_.empty());
  const bool isBlocked = now - lookingSince_ >= (wasFound ? kSaveStuckAfter : kLongestSaveSearch);
  const bool wasUnderWay = wasFound && age < kSaveStuckAfter;
  const auto answer = isBlocked               ? phases::Saves::None
                      : wasUnderWay           ? phases::Saves::UnderWay
                      : age < kNoSaveHoldsFor ? phases::Saves::None
                                              : phases::Saves::Unknown;
  lock.unlock();
  if (age >= kLookForSavesEvery) {
    startLook();
  }
  return answer;
}

bool SaveWatch::lookNow() {
  const auto answers = [&] {
    const std::lock_guard lock(mutex_);
    return std::pair(answers_, lookingSince_ != kNever);
  };
  // A search under way may have passed this thread before its save began, so we await the next.
  const auto [given, isLooking] = answers();
  const uint64_t wanted = given + (isLooking ? 2 : 1);
  const bool isAnswered = pollUntil(kLongestSaveSearch, [&] {
    if (answers().first >= wanted) {
      return true;
    }
    startLook();
    return false;
  });
  const std::lock_guard lock(mutex_);
  return isAnswered && !found_.empty();
}

std::string SaveWatch::found() const {
  const std::lock_guard lock(mutex_);
  return found_.empty() ? slowText_ : found_;
}

} // namespace watchdog
