#include "adapters/c10d/nccl/lookout.h"

#include <semaphore.h>
#include <unistd.h>

#include <csignal>
#include <ctime>

#include "adapters/c10d/nccl/nccl_lane.h"
#include "core/base/detached.h"
#include "core/base/fault.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

constexpr const char* kLookoutName = "watchdog-gpu";
constexpr long kNanosPerSecond = 1000 * kNanosPerMilli;

// Holds what the lookout thread shares with the SIGABRT handler, which cannot take a lock.
struct Aborts {
  Aborts() {
    sem_init(&wake, 0, 0);
  }

  const int pid = getpid();
  sem_t wake{};
  std::atomic<int> lookouts{0}; // This counts our threads, as an old one may outlive disable().
  std::atomic<int> begun{0};
  std::atomic<int> handled{0};
  std::atomic<Millis> patience{kAbortCheckingTime};
};

struct Lookout {
  std::mutex mutex; // This guards the next two members, and changes of the signal handler.
  LookoutPost post;
  const Recorder* runsFor = nullptr;
  Aborts aborts;
};
Lookout* lookout = new Lookout; // This is never freed, because a process may abort during its exit.

// A forked child gets a new `lookout` but inherits the handler, so these two are kept outside it.
struct sigaction earlierHandler;
bool handlerIsInstalled = false;

void onAbort(int number, siginfo_t* info, void* context) {
  if (Aborts& aborts = lookout->aborts; aborts.pid == getpid()) {
    const int turn = ++aborts.begun;
    sem_post(&aborts.wake);
    const Millis began = steadyMillis();
    while (aborts.lookouts > 0 && aborts.handled < turn &&
           steadyMillis() - began < aborts.patience) {
      const timespec pause{.tv_nsec = kNanosPerMilli / 10};
      nanosleep(&pause, nullptr);
    }
  }
  if (earlierHandler.sa_handler == SIG_DFL) {
    sigaction(number, &earlierHandler, nullptr);
    raise(number);
  } else if ((earlierHandler.sa_flags & SA_SIGINFO) != 0) {
    earlierHandler.sa_sigaction(number, info, context);
  } else if (earlierHandler.sa_handler != SIG_IGN) {
    earlierHandler.sa_handler(number);
  }
}

// The handler is installed only once: a later one may chain to ours, which must not chain back.
void installHandler() {
  if (!std::exchange(handlerIsInstalled, true)) {
    struct sigaction own{};
    own.sa_sigaction = onAbort;
    own.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGABRT, &own, &earlierHandler);
  }
}

void sleepUntilNextLook(Aborts& aborts) {
  timespec until{};
  clock_gettime(CLOCK_REALTIME, &until);
  until.tv_nsec += kCheckGpuEvery * kNanosPerMilli;
  until.tv_sec += until.tv_nsec / kNanosPerSecond;
  until.tv_nsec %= kNanosPerSecond;
  sem_timedwait(&aborts.wake, &until);
}

// Returns whether the lookout thread is still needed. A fault of the GPU ends the watching of all
// NCCL groups, but the thread must stay for the SIGABRT that torch is likely to send next.
bool goesOn(const Recorder& recorder) {
  const std::lock_guard lock(lookout->mutex);
  if (recorder.active && (hasGpuFailed() || !NcclLane::openIn(recorder).empty())) {
    return true;
  }
  lookout->runsFor = lookout->runsFor == &recorder ? nullptr : lookout->runsFor;
  return false;
}

void keepLookout(const LookoutPost& post) {
  Aborts& aborts = lookout->aborts;
  Millis faultAt = kNever;
  while (goesOn(*post.recorder)) {
    sleepUntilNextLook(aborts);
    const int begun = aborts.begun;
    for (const auto& lane : NcclLane::openIn(*post.recorder)) {
      lane->checkBackend();
    }
    const Recorder::ProcessState processState = post.recorder->processState();
    if (!processState.gpuFault.empty() && faultAt == kNever) {
      faultAt = steadyMillis();
      aborts.patience = kAbortTellingTime + (2 * processState.settings.rescueTime);
      // The process may be aborting, when Python's logging is not safe to run.
      writeToStderr(
          cat("watchdog: the GPU of rank ", processState.rank, " has failed with ",
              processState.gpuFault, '\n'));
    }
    if (!processState.gpuFault.empty() && begun > 0 && aborts.handled == 0) {
      post.announceAbort(faultAt);
    }
    aborts.handled = begun;
  }
}

} // namespace

void setLookoutPost(LookoutPost post) {
  const std::lock_guard lock(lookout->mutex);
  std::swap(lookout->post, post);
}

void removeAbortHandler() {
  const std::lock_guard lock(lookout->mutex);
  struct sigaction present{};
  if (sigaction(SIGABRT, nullptr, &present) == 0 && present.sa_sigaction == onAbort) {
    sigaction(SIGABRT, &earlierHandler, nullptr);
    handlerIsInstalled = false;
  }
}

void abandonLookout() {
  lookout = new Lookout;
}

void startLookout() {
  const std::lock_guard lock(lookout->mutex);
  const LookoutPost& post = lookout->post;
  if (post.recorder && post.recorder->raises) {
    installHandler();
  }
  if (!post.recorder || lookout->runsFor == post.recorder.get()) {
    return;
  }
  try {
    startDetached(kLookoutName, [post] {
      keepLookout(post);
      --lookout->aborts.lookouts;
    });
    ++lookout->aborts.lookouts;
    lookout->runsFor = post.recorder.get();
  } catch (const std::system_error& error) {
    reportFault(kLookoutName, error.what());
  }
}

} // namespace watchdog
