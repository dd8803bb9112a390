#include "core/sample/native_threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/base/own_memory.h"
#include "core/base/process.h"
#include "core/base/text.h"
#include "core/sample/activity.h"

namespace watchdog {
namespace {

// The threads of these libraries poll or spin, and never make a collective of their own. libc10 is
// not listed, because its pool runs the tasks of torch.jit.fork.
constexpr std::array kHousekeepingLibraries{
    "libtorch_cpu.", "libtorch_cuda.", "libnccl",     "libcuda",           "libcupti",
    "libnvidia-",    "libnvshmem",     "libfabric",   "libucs.",           "libgomp",
    "libiomp",       "libomp",         "libopenblas", "libscipy_openblas", "libjemalloc"};

uintptr_t robustListOf(int tid) {
  uintptr_t head = 0;
  size_t size = 0;
  return syscall(SYS_get_robust_list, tid, &head, &size) == 0 ? head : 0;
}

// Returns a thread's pthread_t, or 0 if the kernel does not say. The kernel knows the thread's list
// of robust mutexes, which lies at a fixed offset in the struct that a pthread_t points to.
uintptr_t descriptorOf(int tid) {
  const uintptr_t head = robustListOf(tid);
  return head == 0 ? 0 : head - (robustListOf(0) - pthread_self());
}

// Runs as a probe thread, and searches its own pthread struct for its start routine and argument.
void* findOwnStart(void* found) {
  constexpr uintptr_t kLargestDescriptor = 4096;
  const OwnMemory memory;
  const std::array start{
      reinterpret_cast<uintptr_t>(&findOwnStart), reinterpret_cast<uintptr_t>(found)};
  for (uintptr_t offset = 0; offset < kLargestDescriptor; offset += sizeof(uintptr_t)) {
    if (memory.read<std::array<uintptr_t, 2>>(pthread_self() + offset) == start) {
      *static_cast<uintptr_t*>(found) = offset;
      break;
    }
  }
  return nullptr;
}

// Returns the offset of the start routine in this C library's pthread struct, or 0 if unknown.
uintptr_t offsetOfStart() {
  static std::atomic<uintptr_t> known{0};
  uintptr_t found = known;
  if (pthread_t probe{}; found == 0 && pthread_create(&probe, nullptr, findOwnStart, &found) == 0) {
    pthread_join(probe, nullptr);
    known = found;
  }
  return found;
}

std::string libraryAt(uintptr_t address) {
  Dl_info info{};
  return dladdr(reinterpret_cast<void*>(address), &info) != 0 && info.dli_fname != nullptr
             ? std::string(baseName(info.dli_fname))
             : "";
}

// Returns the file name of the library whose code a thread was started with, or "".
std::string libraryThatStarted(uintptr_t descriptor, const OwnMemory& memory) {
  const uintptr_t offset = descriptor != 0 ? offsetOfStart() : 0;
  const auto start =
      offset != 0 ? memory.read<std::array<uintptr_t, 2>>(descriptor + offset) : std::nullopt;
  if (!start) {
    return "";
  }
  const auto [routine, argument] = *start;
  const std::string library = libraryAt(routine);
  // Every std::thread starts in libstdc++. Its argument is an object whose virtual table lies in
  // the library that created the thread.
  return library.starts_with("libstdc++") ? libraryAt(memory.read<uintptr_t>(argument).value_or(0))
                                          : library;
}

} // namespace

void addNativeThreads(std::vector<Host::NamedThread>& threads) {
  const OwnMemory memory;
  for (const int tid : listIds("/proc/self/task")) {
    if (tid == getpid() || std::ranges::count(threads, tid, &Host::NamedThread::tid) > 0) {
      continue;
    }
    const ProcessStat stat = readStat(taskFolder(tid));
    const bool isOurs = stat.name == "watchdog" || stat.name.starts_with("watchdog-");
    if (stat.state == 0 || isOurs || isParked(tid)) {
      continue;
    }
    const uintptr_t descriptor = descriptorOf(tid);
    const std::string library = libraryThatStarted(descriptor, memory);
    const auto isIt = [&](const char* start) { return library.starts_with(start); };
    if (std::ranges::none_of(kHousekeepingLibraries, isIt)) {
      threads.push_back(
          {.ident = descriptor != 0 ? descriptor : static_cast<uint64_t>(tid),
           .tid = tid,
           .name = library.empty() ? stat.name : cat(stat.name, " (", library, ')')});
    }
  }
}

} // namespace watchdog
