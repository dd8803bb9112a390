#include "core/sample/stillness.h"

#include <algorithm>
#include <ctime>

#include "core/base/detached.h"
#include "core/base/text.h"
#include "core/sample/activity.h"
#include "core/sample/awaited.h"

namespace watchdog {
namespace {

// A process counts as making steps or calls regularly once it has made this many.
constexpr uint64_t kRegularIterations = 8;
constexpr uint64_t kRegularCalls = 16;

// Python and multiprocessing join threads and processes here, before any exit hook of ours runs.
bool isShutDown(const Frame& frame) {
  return (frame.function == "_shutdown" && frame.file.ends_with("/threading.py")) ||
         (frame.function == "_exit_function" && frame.file.ends_with("/multiprocessing/util.py"));
}

Millis cpuTimeOf(const std::vector<int>& processes) {
  Millis sum = 0;
  for (const int pid : processes) {
    if (clockid_t clock = 0; clock_getcpuclockid(pid, &clock) == 0) {
      sum += nanosBy(clock) / kNanosPerMilli;
    }
  }
  return sum;
}

Stillness::Glance glanceAt(Host& host, const std::vector<int>& children) {
  const std::string io = readFile("/proc/self/io");
  Stillness::Glance glance{
      .bytesRead = numberAfter(io, "rchar:", 10), .bytesWritten = numberAfter(io, "wchar:", 10)};
  for (const auto& [ident, stack] : host.stacks({host.mainThread()})) {
    const bool isMain = ident == host.mainThread();
    glance.stacks += isMain || std::ranges::any_of(stack, &Frame::user) ? stackKey(stack) : 0;
    glance.isExiting |= isMain && std::ranges::any_of(stack, isShutDown);
  }
  glance.cpuOfChildren = cpuTimeOf(children);
  return glance;
}

// Says whether the process did real I/O, or its children used the CPU, between two glances `time`
// apart. The thresholds ignore our own reading of the stacks, logs, and a child that polls.
bool hasWorked(const Stillness::Glance& before, const Stillness::Glance& after, Millis time) {
  return after.bytesRead > before.bytesRead + (4U << 20U) ||
         after.bytesWritten > before.bytesWritten + (256U << 10U) ||
         after.cpuOfChildren > before.cpuOfChildren + (time / 50);
}

bool isAnyIn(Activity activity, const Inspection& inspection) {
  return inspection.threads.front().state.activity == activity ||
         std::ranges::count(inspection.awaited, activity, &Awaited::activity) > 0;
}

bool awaitsRequest(const Inspection& inspection) {
  const ThreadState& main = inspection.threads.front().state;
  return (inspection.innerWaits && inspection.innerWaits->awaitsRequest) ||
         main.activity == Activity::AwaitingTask || main.activity == Activity::ReadingStdin ||
         isInDebugger(main.stack);
}

// Says whether the main thread waits for work that should end, such as on a GPU, a disk or a file
// lock. An idle server does not wait in these ways, so they count even if there are no steps.
bool awaitsWork(const Inspection& inspection) {
  const Inspection::Thread& main = inspection.threads.front();
  const KnownCode code = main.state.stack.empty() ? KnownCode::None : main.state.stack[0].known;
  return (inspection.innerWaits && inspection.innerWaits->awaitsWork) ||
         isAnyIn(Activity::InDiskIo, inspection) || code == KnownCode::AwaitsDevice ||
         code == KnownCode::AwaitsStream ||
         (main.state.activity == Activity::OnLock && !awaitedFileLock(main.tid).empty());
}

// A thread that computes is not stuck, and one that reads a socket may be a server's.
bool areAwaitedBlocked(const Inspection& inspection) {
  return std::ranges::all_of(inspection.awaited, [](const Awaited& each) {
    return each.activity == Activity::Asleep || each.activity == Activity::OnLock;
  });
}

} // namespace

void Stillness::tick(bool isOccupied, Millis now) {
  const auto [iterations, counts] = recorder_.journal.iterations();
  const uint64_t work = counts + sampler_.progress();
  const bool hasNewWork = std::exchange(work_, work) != work;
  if (hasNewWork) {
    // Pauses in a job's first few steps are forgotten, as they say nothing about later steps.
    const bool isStarting = std::exchange(iterations_, iterations) != iterations &&
                            2 * iterations <= kRegularIterations;
    usualStill_ = isStarting ? 0 : std::max(usualStill_, longestStill_);
    longestStill_ = 0;
    workedAt_ = now;
  }
  const bool isInTimedRegion = std::ranges::any_of(sampler_.waits(), [](const Wait& each) {
    return each.kind == WaitKind::Loader || each.kind == WaitKind::Section;
  });
  // A process with regular steps or calls is looked at more often until it is judged, so that a
  // slow loop is seen to move.
  const Millis gap = patience() / (isRegular() && !isJudged_ ? 12 : 4);
  if (hasNewWork || isOccupied || isInTimedRegion || sampler_.hasWaitForPeers()) {
    lookedAt_ = now;
    last_ = {};
    restart(now);
  } else if (now - lookedAt_ >= gap) {
    look(now);
  }
}

bool Stillness::isRegular() const {
  return iterations_ >= kRegularIterations || sampler_.progress() >= kRegularCalls;
}

Millis Stillness::patience() const {
  return std::max(sampler_.processState().settings.warnAfter, kShortestStandstill);
}

void Stillness::restart(Millis now) {
  stillSince_ = now;
  isJudged_ = false;
  const Standstill& told = sampler_.processState().standstill;
  const uint64_t work = told.work == work_ ? work_ : 0;
  if (told.motion != Motion::Busy || told.work != work) {
    recorder_.update([&](Snapshot& own) {
      own.standstill = {.work = work};
      own.threads.clear();
      own.awaited.clear();
    });
  }
}

void Stillness::look(Millis now) {
  const Millis gap = now - std::exchange(lookedAt_, now);
  const auto take = [&host = host_, children = children_] { return glanceAt(host, children); };
  std::optional<Glance> glance = askBounded("watchdog-look", kReadPatience, take);
  if (!glance) {
    return;
  }
  const Life life = sampler_.processState().life;
  glance->isExiting |= life == Life::Exiting || life == Life::Crashed || life == Life::Finished;
  const Glance before = std::exchange(last_, *glance);
  // A loop that calls is_completed() on a handle that only wait() can complete gets nowhere, even
  // if its stack changes between the polls.
  const uint64_t polls = recorder_.vainPolls.load(std::memory_order_relaxed);
  const bool pollsInVain = std::exchange(vainPolls_, polls) != polls && before.stacks != 0;
  if ((before.stacks != last_.stacks && !pollsInVain) || before.isExiting != last_.isExiting) {
    children_.clear();
    restart(now);
  } else if (hasWorked(before, last_, gap)) {
    restart(now);
  }
  longestStill_ = std::max(longestStill_, now - stillSince_);
  const Millis limit = std::max(patience(), last_.isExiting ? 0 : 3 * usualStill_);
  if (!isJudged_ && now - stillSince_ >= limit) {
    judge(pollsInVain, now);
  }
}

// Decides why the process stands still, and records that for its heartbeats. After a return without
// `isJudged_`, the process still counts as busy, and the next look tries again.
void Stillness::judge(bool pollsInVain, Millis now) {
  Inspection inspection = inspect(host_, sampler_.threads(), sampler_.lanes(), true, false);
  followMainThread(host_, inspection);
  if (inspection.threads.empty() || !(inspection.innerWaits || inspection.isGilKept)) {
    return;
  }
  std::vector<int> children;
  for (const Awaited& each : inspection.awaited) {
    if (each.pid != 0) {
      children.push_back(each.pid);
    }
  }
  if (std::exchange(children_, children) != children) {
    last_.cpuOfChildren = cpuTimeOf(children); // The next look shows whether they use the CPU.
    return;
  }
  if (last_.isExiting && isAnyIn(Activity::Running, inspection)) {
    return;
  }
  isJudged_ = true;
  if (awaitsRequest(inspection)) {
    return;
  }
  const bool mayIdle = std::ranges::count(sampler_.waits(), WaitKind::Store, &Wait::kind) > 0;
  Motion motion = Motion::Quiet;
  if (pollsInVain) {
    motion = Motion::PollsInVain;
  } else if (
      !mayIdle && (iterations_ >= kRegularIterations || (isRegular() && awaitsWork(inspection)))) {
    motion = Motion::Stopped;
  } else if (inspection.innerWaits && inspection.innerWaits->awaitsBuild) {
    motion = Motion::Blocked;
  } else if (
      const Millis timeout = sampler_.processState().settings.timeout;
      !mayIdle && !last_.isExiting && timeout != kNever && !sampler_.lanes().empty() &&
      (awaitsWork(inspection) || (inspection.innerWaits && inspection.innerWaits->joinsCall))) {
    // With no steps to go by, only the user's timeout says how long is too long. A thread that
    // polls in native code is now and then seen running, so the next look tries again.
    isJudged_ =
        now - stillSince_ >= timeout && (awaitsWork(inspection) || areAwaitedBlocked(inspection));
    motion = isJudged_ ? Motion::Blocked : Motion::Quiet;
  }
  recorder_.update([&](Snapshot& own) {
    own.standstill = last_.isExiting ? Standstill{Motion::CannotExit, work_, now - stillSince_}
                                     : Standstill{motion, work_, now - workedAt_};
    // A rank that is ending is not inspected on request, so its heartbeats carry its stack.
    if (own.life != Life::Running) {
      own.threads = {inspection.threads.front().state};
      own.awaited = inspection.awaited;
    }
  });
}

} // namespace watchdog
