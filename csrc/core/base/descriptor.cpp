#include "core/base/descriptor.h"

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <unordered_set>

namespace watchdog {
namespace {

// Those that a forked child must close. For any thread.
struct OpenDescriptors {
  std::mutex mutex; // a leaf, also held across a fork
  std::unordered_set<int> all;
};

OpenDescriptors& openDescriptors() {
  static auto* const open = [] {
    auto* created = new OpenDescriptors; // leaked: our threads outlive static destructors
    pthread_atfork(
        [] { openDescriptors().mutex.lock(); }, [] { openDescriptors().mutex.unlock(); },
        [] {
          for (const int fd : std::exchange(openDescriptors().all, {})) {
            close(fd);
          }
          openDescriptors().mutex.unlock();
        });
    return created;
  }();
  return *open;
}

} // namespace

Descriptor::Descriptor(const std::function<int()>& open) {
  const std::lock_guard lock(openDescriptors().mutex);
  fd_ = open();
  if (fd_ >= 0) {
    openDescriptors().all.insert(fd_);
  }
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) {
    const int error = errno;
    const std::lock_guard lock(openDescriptors().mutex);
    if (openDescriptors().all.erase(fd_) > 0) {
      close(fd_);
    }
    errno = error;
  }
}

} // namespace watchdog
