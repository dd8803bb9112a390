#include "core/sample/inspector.h"

#include <unistd.h>

#include <algorithm>
#include <map>

#include "core/base/detached.h"
#include "core/base/process.h"
#include "core/base/text.h"
#include "core/model/torch_frames.h"
#include "core/sample/activity.h"

namespace watchdog {
namespace {

constexpr size_t kMostInFull = 16;
constexpr size_t kMostWorkers = 16;

std::optional<std::vector<Host::NamedThread>> askForThreads(Host& host, bool& isLate) {
  static OneAtATime python;
  const auto answer = python.ask("watchdog-gil", kGilPatience, [&host] { return host.threads(); });
  isLate = !answer;
  return answer.value_or(std::nullopt);
}

// Tells a main thread that keeps the GIL from a crowded host, on which any answer comes late.
class GilRequest {
 public:
  explicit GilRequest(const Host& host) : host_(host) {}

  // Returns what the main thread does if our request is still unanswered. A thread that has hardly
  // run since the request has had no chance to hand over the GIL. Not every kernel counts that.
  Activity explain() const {
    const Activity seen = activityAt(mainFolder_);
    const Micros ran = cpuTimeAt(mainFolder_).ran - ranBefore_;
    if (host_.gilTurns != turnsBefore_) {
      // Our own thread has had the GIL, so the main thread may be waiting for its turn.
      return seen == Activity::OnLock && ran > 0 ? Activity::Running : seen;
    }
    const bool isStarved =
        seen == Activity::Running && ranBefore_ > 0 && 2 * ran < steadyMicros() - madeAt_;
    return isStarved ? seen : Activity::KeepingGil;
  }

 private:
  const Host& host_;
  const std::string mainFolder_ = taskFolder(os().pid());
  const uint64_t turnsBefore_ = host_.gilTurns;
  const Micros ranBefore_ = cpuTimeAt(mainFolder_).ran;
  const Micros madeAt_ = steadyMicros();
};

Ticket futureAwaitedBy(int tid, const Lanes& lanes) {
  const uintptr_t address = sleepsOn(taskFolder(tid)).value_or(0);
  for (auto lane = lanes.begin(); lane != lanes.end() && address != 0; ++lane) {
    if (const Ticket ticket = (*lane)->callAwaitedAt(address)) {
      return ticket;
    }
  }
  return {};
}

bool isIdleActor(const Stack& stack) {
  return !stack.empty() && stack.front().known == KnownCode::AwaitsTask;
}

std::map<uint64_t, Inspection::Thread> describeNamed(const std::vector<Host::NamedThread>& named) {
  std::map<uint64_t, Inspection::Thread> threads;
  for (const Host::NamedThread& each : named) {
    // An idle pool worker may have been handed work for which it has yet to wake up. Its stack,
    // which is read later, tells whether it has woken.
    const bool isHarmless = each.duty == Host::Duty::Housekeeping ||
                            (each.duty == Host::Duty::Idle && isParked(each.tid));
    threads[each.ident] = {
        .state = {.name = printable(each.name, 60)},
        .tid = each.tid,
        .mayCall = !isHarmless,
        .mayCatch = each.mayCatch};
  }
  return threads;
}

void addRecords(const ThreadRecords& records, std::map<uint64_t, Inspection::Thread>& threads) {
  for (const auto& record : records) {
    if (!record->alive || !(record->hasCalled || threads.contains(record->ident))) {
      continue;
    }
    // A native thread that has made calls may make more. An autograd thread works for the caller of
    // backward(), so it is idle while it has no Python frame.
    Inspection::Thread& thread = threads[record->ident];
    thread.state.id = record->id;
    thread.tid = record->tid;
    thread.readsBehind = {record->readsBehind};
    if (record->isAutograd) {
      thread.mayCall = !thread.state.stack.empty() && record->blockedOn == 0;
    }
  }
}

Inspection lookAtThreads(
    Host& host, const ThreadRecords& records, const Lanes& lanes, bool withActivity) {
  std::vector<uint64_t> inFull{host.mainThread()};
  for (const auto& record : records) {
    if (record->alive && record->hasCalled && inFull.size() < kMostInFull) {
      inFull.push_back(record->ident);
    }
  }
  std::map<uint64_t, uint64_t> earlier;
  for (const Host::ThreadStack& each : host.stacks(inFull)) {
    earlier[each.ident] = stackKey(each.stack);
  }
  const GilRequest request(host);
  bool isLate = false;
  const auto named = askForThreads(host, isLate);
  sleepFor(withActivity ? kSecondLookAfter : 0);
  const Activity ofLateMain = isLate ? request.explain() : Activity::Unknown;
  Inspection inspection{
      .knowsAllThreads = named.has_value(),
      .isPythonLate = isLate,
      .isGilKept = ofLateMain == Activity::KeepingGil};
  const auto listed = named.value_or(std::vector<Host::NamedThread>{});
  auto threads = describeNamed(listed);
  for (auto& [ident, stack] : host.stacks(inFull)) {
    // A thread that `threading` does not list may call only while it has Python frames.
    Inspection::Thread& thread =
        threads.try_emplace(ident, Inspection::Thread{.mayCall = !stack.empty()}).first->second;
    thread.still = earlier[ident] == stackKey(stack);
    thread.state.stack = std::move(stack);
  }
  for (const Host::NamedThread& each : listed) {
    threads[each.ident].mayCall |= each.duty == Host::Duty::Idle && !threads[each.ident].still;
  }
  addRecords(records, threads);
  for (auto& [ident, thread] : threads) {
    thread.state.main = ident == host.mainThread();
    thread.tid = thread.state.main && thread.tid == 0 ? getpid() : thread.tid;
    if (withActivity && thread.tid != 0) {
      const bool mayKeepGil = isLate && thread.state.main && thread.still;
      thread.state.activity = mayKeepGil ? ofLateMain : activityAt(taskFolder(thread.tid));
      // A thread whose stack has changed was only waiting for its turn at the GIL.
      if (!thread.still && thread.state.activity == Activity::OnLock) {
        thread.state.activity = Activity::Running;
      }
      thread.awaitedFuture = futureAwaitedBy(thread.tid, lanes);
    }
    if (isIdleActor(thread.state.stack)) {
      thread.state.activity = Activity::AwaitingTask;
    }
    auto& all = inspection.threads;
    all.insert(thread.state.main ? all.begin() : all.end(), std::move(thread));
  }
  return inspection;
}

// Listing the threads first registers newly imported debuggers, and checks their terminals.
std::optional<std::vector<Host::ThreadStack>> freshStacks(Host& host) {
  return askBounded("watchdog-look", kStackPatience, [&host] {
    bool isLate = false;
    askForThreads(host, isLate);
    return host.stacks({host.mainThread()});
  });
}

} // namespace

// DataLoader workers are children of this process or of its fork server, and torch names them.
std::vector<WorkerState> findBusyWorkers(Host& host) {
  std::vector<WorkerState> workers;
  for (const int pid : listIds("/proc")) {
    const std::string folder = cat("/proc/", pid);
    const ProcessStat stat = readStat(folder);
    const bool ours =
        stat.name == "pt_data_worker" &&
        (stat.parent == getpid() || readStat(cat("/proc/", stat.parent)).parent == getpid());
    auto worker = ours && workers.size() < kMostWorkers ? host.workerAt(pid) : std::nullopt;
    if (!worker) {
      continue;
    }
    const auto loop = std::ranges::find_if(
        worker->stack, [](const Frame& each) { return each.function == kWorkerLoopFunction; });
    const bool idle = loop != worker->stack.begin() && (loop - 1)->file.ends_with("/queues.py");
    if (!idle) {
      worker->stack.erase(loop, worker->stack.end()); // The outer frames are the parent's.
      worker->activity = activityAt(folder);
      workers.push_back(std::move(*worker));
    }
  }
  return workers;
}

bool isInDebugger(const Stack& stack) {
  return std::ranges::any_of(
      stack, [](const Frame& frame) { return frame.known == KnownCode::Debugger; });
}

bool isStillInDebugger(Host& host) {
  const auto stacks = freshStacks(host);
  return !stacks || std::ranges::any_of(*stacks, isInDebugger, &Host::ThreadStack::stack);
}

Stack mainStack(Host& host) {
  for (auto& [ident, stack] : freshStacks(host).value_or(std::vector<Host::ThreadStack>{})) {
    if (ident == host.mainThread()) {
      return stack;
    }
  }
  return {};
}

Inspection inspect(
    Host& host,
    const ThreadRecords& records,
    const Lanes& lanes,
    bool withActivity,
    bool withWorkers) {
  const auto look = [&host, records, lanes, withActivity, withWorkers] {
    Inspection inspection = lookAtThreads(host, records, lanes, withActivity);
    inspection.workers = withWorkers ? findBusyWorkers(host) : inspection.workers;
    return inspection;
  };
  return askBounded("watchdog-look", kInspectionPatience, look).value_or(Inspection{});
}

std::map<LaneId, Traffic> inspectTraffic(Lanes lanes, const std::vector<Wait>& waits) {
  std::erase_if(lanes, [&](const auto& lane) {
    return std::ranges::none_of(waits, [&](const Wait& wait) {
      return wait.lane == lane->info.id && wait.isCall() && wait.age >= kReadTrafficAfter &&
             lane->has(Trait::NoticesLostPeer);
    });
  });
  std::map<LaneId, Traffic> unanswered; // If the look fails, assume that data is on its way.
  for (const auto& lane : lanes) {
    unanswered[lane->info.id] = {.quietFor = 0, .mayDeliver = lane->members};
  }
  const auto look = [lanes] {
    std::map<LaneId, Traffic> seen;
    for (const auto& lane : lanes) {
      seen[lane->info.id] = lane->traffic();
    }
    return seen;
  };
  return lanes.empty() ? unanswered
                       : askBounded("watchdog-look", kReadPatience, look).value_or(unanswered);
}

RankContext inspectRankContext(Host& host, const Inspection& inspection, bool withActivity) {
  static OneAtATime python;
  const auto fromPython = [&host, withActivity] { return host.rankContext(withActivity); };
  RankContext rankContext =
      inspection.isPythonLate
          ? RankContext{}
          : python.ask("watchdog-gil", kContextPatience, fromPython).value_or(RankContext{});
  if (!withActivity) {
    return rankContext;
  }
  std::vector<int> blocked;
  for (const Inspection::Thread& thread : inspection.threads) {
    if (thread.state.activity == Activity::OnLock && (thread.state.main || thread.state.id != 0)) {
      blocked.push_back(thread.tid);
    }
  }
  const auto locks = askBounded("watchdog-look", kGilPatience, [blocked] {
    RankContext found{.heldLocks = heldFileLocks()};
    for (auto tid = blocked.begin(); tid != blocked.end() && found.awaitedLock.empty(); ++tid) {
      found.awaitedLock = awaitedFileLock(*tid);
    }
    return found;
  });
  if (locks) {
    rankContext.heldLocks = locks->heldLocks;
    rankContext.awaitedLock =
        locks->awaitedLock.empty() ? rankContext.awaitedLock : locks->awaitedLock;
  }
  return rankContext;
}

void addInspected(RankContext inspected, bool isWitness, RankContext& recorded) {
  inspected.progress = std::move(recorded.progress);
  inspected.subjects = std::move(recorded.subjects);
  auto& exceptions = inspected.exceptions;
  exceptions.insert(exceptions.end(), recorded.exceptions.begin(), recorded.exceptions.end());
  if (!isWitness) {
    inspected.buckets.clear();
    inspected.frames.clear();
    inspected.modules.clear();
  }
  recorded = std::move(inspected);
}

} // namespace watchdog
