// A lifeline is a robust mutex in shared memory, which the kernel frees as soon as its owner is
// killed. The owner's sockets close much later, once all its memory has been given back.
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <climits>
#include <csignal>

#include "core/base/detached.h"
#include "core/base/process.h"
#include "core/base/text.h"
#include "core/channel/network.h"

namespace watchdog {
namespace {

struct LifelinePage {
  pthread_mutex_t mutex;
  uint64_t nonce;
};

constexpr const char* kLifelineName = "watchdog-lifeline";

std::shared_ptr<LifelinePage> mapPage(int file) {
  void* page = mmap(nullptr, sizeof(LifelinePage), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (page == MAP_FAILED) {
    return nullptr;
  }
  return {static_cast<LifelinePage*>(page), [](LifelinePage* own) { munmap(own, sizeof *own); }};
}

std::shared_ptr<LifelinePage> pageOf(const Identity& rank) {
  const std::string path = cat("/proc/", rank.pid, "/fd/", rank.lifeline);
  // The descriptor may name another file by now, and merely opening that could have effects.
  if (!linkTarget(path).starts_with(cat("/memfd:", kLifelineName))) {
    return nullptr;
  }
  const Descriptor file([&] { return open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK); });
  const bool isWhole = file && lseek(file.get(), 0, SEEK_END) == sizeof(LifelinePage);
  const auto page = isWhole ? mapPage(file.get()) : nullptr;
  return page && page->nonce == rank.nonce ? page : nullptr;
}

// We wait on the mutex's futex ourselves, as pthread_mutex_lock could not be told to stop.
uint32_t* wordOf(LifelinePage& page) {
  return reinterpret_cast<uint32_t*>(&page.mutex.__data.__lock);
}

// Sleeps until the futex word changes or some time has passed, and returns its value.
uint32_t sleepOn(uint32_t* word) { // NOLINT(readability-non-const-parameter)
  uint32_t seen = __atomic_load_n(word, __ATOMIC_ACQUIRE);
  const uint32_t awaited = seen | FUTEX_WAITERS;
  if ((seen & FUTEX_TID_MASK) != 0 &&
      __atomic_compare_exchange_n(
          word, &seen, awaited, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
    const timespec limit{kLifelineRecheckSeconds, 0};
    syscall(SYS_futex, word, FUTEX_WAIT, awaited, &limit);
  }
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

// Returns the signal that killed the process, or 0 if it exited or a launcher ended it. An older
// kernel shows the signal only once the main thread has ended, so this waits a moment.
int signalThatKilled(int pid) {
  int status = 0;
  pollUntil(kExitStatusTime, [&] { return (status = exitStatusOf(pid)) != 0; });
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  return signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT ? 0
                                                                                        : signal;
}

int64_t killsIn(const std::string& file) {
  return static_cast<int64_t>(numberAfter(readFile(file), "\noom_kill ", 10, UINT64_MAX));
}

// Returns the file that counts the out-of-memory kills of the process's cgroup, or "".
std::string cgroupFileOf(int pid) {
  std::string found;
  const std::string cgroups = readFile(cat("/proc/", pid, "/cgroup"));
  for (const std::string_view line : split(cgroups, '\n')) {
    const size_t first = line.find(":memory:");
    const std::string file =
        first != std::string_view::npos
            ? cat("/sys/fs/cgroup/memory", line.substr(first + 8), "/memory.oom_control")
        : line.starts_with("0::") ? cat("/sys/fs/cgroup", line.substr(3), "/memory.events")
                                  : "";
    found = !file.empty() && killsIn(file) >= 0 ? file : found;
  }
  return found;
}

} // namespace

std::shared_ptr<void> Network::holdLifeline(Identity& self) {
  const auto file =
      std::make_shared<Descriptor>([] { return memfd_create(kLifelineName, MFD_CLOEXEC); });
  const bool isMade = *file && ftruncate(file->get(), sizeof(LifelinePage)) == 0;
  const auto page = isMade ? mapPage(file->get()) : nullptr;
  if (!page) {
    return nullptr;
  }
  page->nonce = self.nonce;
  pthread_mutexattr_t kind;
  pthread_mutexattr_init(&kind);
  pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
  const bool isHeld =
      pthread_mutex_init(&page->mutex, &kind) == 0 && pthread_mutex_lock(&page->mutex) == 0;
  pthread_mutexattr_destroy(&kind);
  if (!isHeld) {
    return nullptr;
  }
  self.lifeline = file->get();
  return {page.get(), [file, page](void*) { pthread_mutex_unlock(&page->mutex); }};
}

std::shared_ptr<void> Network::watchLifeline(
    const Identity& rank, std::function<void(Death)> onEnded) {
  const auto page = pageOf(rank);
  if (!page) {
    return nullptr;
  }
  const auto isOver = std::make_shared<std::atomic<bool>>(false);
  startDetached("watchdog-peer", [page, isOver, pid = rank.pid, onEnded = std::move(onEnded)] {
    const std::string cgroupFile = cgroupFileOf(pid);
    const std::string file = cgroupFile.empty() ? "/proc/vmstat" : cgroupFile;
    // The kernel counts an out-of-memory kill before it kills, so `latest` may already include this
    // one. We therefore compare with the reading before it.
    int64_t latest = killsIn(file);
    int64_t earlier = latest;
    uint32_t word = 0;
    while (!*isOver && ((word = sleepOn(wordOf(*page))) & FUTEX_TID_MASK) != 0) {
      earlier = std::exchange(latest, killsIn(file));
    }
    if ((word & FUTEX_OWNER_DIED) != 0) {
      const int signal = signalThatKilled(pid);
      Death death{.signal = signal, .isSeen = true};
      if (signal == SIGKILL && earlier >= 0 && killsIn(file) > earlier) {
        death.memoryKill = cgroupFile.empty() ? MemoryKill::OnHost : MemoryKill::InCgroup;
      }
      onEnded(death);
    }
  });
  const auto recall = [page, isOver](void*) {
    *isOver = true;
    syscall(SYS_futex, wordOf(*page), FUTEX_WAKE, INT_MAX);
  };
  return {page.get(), recall};
}

} // namespace watchdog
