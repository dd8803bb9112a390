#include "core/base/os.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <system_error>
#include <thread>

#include "core/base/descriptor.h"
#include "core/base/hash.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

constinit OperatingSystem realOs;
constinit std::atomic<OperatingSystem*> currentOs{&realOs};

// A KernelTimer is a descriptor that is readable once it has fired.
class KernelTimer : public Timer {
 public:
  KernelTimer(const char* call, const std::function<int()>& open) : file_(open) {
    if (!file_) {
      throw std::system_error(errno, std::generic_category(), call);
    }
  }
  void set(int64_t nanos) override {
    const itimerspec time{.it_interval = {}, .it_value = {0, nanos}};
    timerfd_settime(descriptor(), 0, &time, nullptr);
  }
  bool read() override {
    uint64_t expiries = 0;
    return ::read(descriptor(), &expiries, sizeof expiries) > 0;
  }
  int descriptor() const override {
    return file_.get();
  }

 private:
  Descriptor file_;
};

class KernelBell : public KernelTimer {
 public:
  KernelBell() : KernelTimer("eventfd", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }) {}
  void set(int64_t /*nanos*/) override {
    eventfd_write(descriptor(), 1);
  }
};

} // namespace

OperatingSystem& os() {
  return *currentOs.load(std::memory_order_relaxed);
}

void setOs(OperatingSystem* replacement) {
  currentOs.store(replacement != nullptr ? replacement : &realOs, std::memory_order_relaxed);
}

Millis steadyMillis() {
  return os().now();
}

// Every call reads this clock, so the real one is read without a virtual call.
[[gnu::flatten]] Micros steadyMicros() {
  return &os() == &realOs ? realOs.OperatingSystem::nowInMicros() : os().nowInMicros();
}

Micros OperatingSystem::nowInMicros() {
  return nanosBy(CLOCK_MONOTONIC) / 1000;
}

Millis OperatingSystem::now() {
  return kernelMillis();
}

void OperatingSystem::sleep(int64_t micros) {
  std::this_thread::sleep_for(std::chrono::microseconds(micros));
}

bool OperatingSystem::waitFor(const std::future<void>& future, Millis limit) {
  return future.wait_for(std::chrono::milliseconds(limit)) == std::future_status::ready;
}

std::unique_ptr<Timer> OperatingSystem::makeTimer() {
  return std::make_unique<KernelTimer>(
      "timerfd_create", [] { return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK); });
}

std::unique_ptr<Timer> OperatingSystem::makeBell() {
  return std::make_unique<KernelBell>();
}

void OperatingSystem::startThread(const char* name, std::function<void()> work) {
  // A new thread inherits its creator's signal mask, so all signals are blocked while it starts.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restoredAtExit(&before);
  std::thread([name, work = std::move(work)] {
    pthread_setname_np(pthread_self(), name);
    work();
  }).detach();
}

std::function<void()>& OperatingSystem::tickWhileWaiting() {
  thread_local std::function<void()> tick;
  return tick;
}

int OperatingSystem::pid() {
  return getpid();
}

std::string OperatingSystem::hostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

uint64_t OperatingSystem::pidSpace() {
  struct stat space{};
  const std::string boot = watchdog::readFile("/proc/sys/kernel/random/boot_id");
  if (boot.empty() || stat("/proc/self/ns/pid", &space) != 0) {
    return randomNumber();
  }
  return mixText(space.st_ino, boot);
}

uint64_t OperatingSystem::randomNumber() {
  uint64_t number = 0;
  if (getentropy(&number, sizeof number) != 0) {
    throw std::system_error(errno, std::generic_category(), "getentropy");
  }
  return number;
}

std::string OperatingSystem::readFile(const std::string& path, size_t limit) {
  std::string text;
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) {
    return text;
  }
  std::array<char, 8192> block{};
  for (ssize_t got = 0; text.size() < limit && (got = read(fd, block.data(), block.size())) > 0;) {
    text.append(block.data(), static_cast<size_t>(got));
  }
  close(fd);
  return text;
}

std::vector<int> OperatingSystem::listIds(const std::string& folder) {
  std::vector<int> ids;
  if (DIR* listing = opendir(folder.c_str())) {
    while (const dirent* entry = readdir(listing)) {
      if (const long id = std::strtol(entry->d_name, nullptr, 10); id > 0) {
        ids.push_back(static_cast<int>(id));
      }
    }
    closedir(listing);
  }
  return ids;
}

void OperatingSystem::writeToStderr(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
    if (written < 0 && errno != EINTR) {
      return;
    }
    text.remove_prefix(written < 0 ? 0 : static_cast<size_t>(written));
  }
}

void OperatingSystem::exit(int code) {
  _exit(code);
}

} // namespace watchdog
