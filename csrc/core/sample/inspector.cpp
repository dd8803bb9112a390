#include "core/sample/inspector.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/base/detached.h"
#include "core/base/process.h"
#include "core/base/text.h"
#include "core/model/torch_frames.h"
#include "core/sample/activity.h"

namespace watchdog {
namespace {

constexpr Millis kGilPatience = 150;
constexpr Millis kSecondLookAfter = 25;
constexpr Millis kCertainAfter = 1000;
constexpr size_t kMostThreads = 64;
constexpr size_t kMostWorkers = 16;

std::string taskFolder(int tid) {
  return cat("/proc/self/task/", tid);
}

bool isIdlePoolWorker(const Stack& stack) {
  const auto isIdle = [](const Frame& frame) {
    return contains(frame.file, "/concurrent/futures/") &&
           frame.function == "wait_result_broken_or_wakeup";
  };
  return !stack.empty() && ((stack[0].function == "_worker" &&
                             stack[0].file.ends_with("/concurrent/futures/thread.py")) ||
                            std::any_of(stack.begin(), stack.end(), isIdle));
}

bool isAnyThreadRunning() {
  const std::vector<int> tids = listIds("/proc/self/task");
  return std::any_of(tids.begin(), tids.end(), [](int tid) {
    const ProcessStat stat = readStat(taskFolder(tid));
    return stat.state == 'R' && !stat.name.starts_with("watchdog");
  });
}

// Torch names its workers. They are this process's children, or those of its fork server.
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
    const auto loop = std::find_if(
        worker->stack.begin(), worker->stack.end(),
        [](const Frame& each) { return each.function == kWorkerLoopFunction; });
    const bool idle = loop != worker->stack.begin() && (loop - 1)->file.ends_with("/queues.py");
    if (!idle) {
      worker->stack.erase(loop, worker->stack.end()); // beyond it lies the stack that forked it
      worker->activity = activityAt(folder);
      workers.push_back(std::move(*worker));
    }
  }
  return workers;
}

// One at a time, or they would pile up behind a thread that keeps the GIL.
std::optional<std::vector<Host::NamedThread>> askForThreads(Host& host, bool& gilIsKept) {
  static std::atomic<int> asking{0}; // holds a pid, because a fork inherits it
  gilIsKept = asking.exchange(getpid()) == getpid();
  if (gilIsKept) {
    return std::nullopt;
  }
  const auto answer = askBounded("watchdog-gil", kGilPatience, [&host] {
    auto threads = host.threads();
    asking = 0;
    return threads;
  });
  gilIsKept = !answer;
  return answer.value_or(std::nullopt);
}

Inspection lookAtThreads(Host& host, const ThreadRecords& records, bool withActivity) {
  bool gilIsKept = false;
  const auto named = askForThreads(host, gilIsKept);
  Inspection inspection{.knowsAllThreads = named.has_value()};
  std::map<uint64_t, uint64_t> earlier;
  if (withActivity) {
    for (const Host::ThreadStack& each : host.stacks()) {
      earlier[each.ident] = stackKey(each.stack);
    }
    inspection.isQuiet = !isAnyThreadRunning();
    sleepFor(kSecondLookAfter);
    inspection.isQuiet = inspection.isQuiet && !isAnyThreadRunning();
  }
  for (auto& [ident, stack] : host.stacks()) {
    Inspection::Thread thread{.state = {.main = ident == host.mainThread()}};
    int tid = thread.state.main ? getpid() : 0;
    thread.mayCall = thread.state.main;
    for (const Host::NamedThread& each : named.value_or(std::vector<Host::NamedThread>{})) {
      if (each.ident == ident) {
        thread.state.name = printable(each.name, 60);
        thread.mayCall = !each.daemon && !isIdlePoolWorker(stack);
        tid = each.tid;
      }
    }
    for (const auto& record : records) {
      if (record->ident == ident && record->alive) {
        thread.state.id = record->id;
        thread.mayCall = thread.mayCall || (record->hasCalled && !record->isAutograd);
        tid = record->tid;
      }
    }
    thread.still = earlier[ident] == stackKey(stack);
    if (withActivity && tid != 0) {
      const bool keepsGil = gilIsKept && thread.state.main && thread.still;
      thread.state.activity = keepsGil ? Activity::KeepingGil : activityAt(taskFolder(tid));
      // One that moves was only caught waiting for its turn at the GIL.
      if (!thread.still && thread.state.activity == Activity::OnLock) {
        thread.state.activity = Activity::Running;
      }
    }
    thread.state.stack = std::move(stack);
    inspection.threads.push_back(std::move(thread));
  }
  // Native threads that have made calls, and have no Python state at the moment.
  for (const auto& record : records) {
    const auto isIt = [&](const Inspection::Thread& each) { return each.state.id == record->id; };
    if (record->alive && record->hasCalled && !record->isAutograd &&
        std::none_of(inspection.threads.begin(), inspection.threads.end(), isIt)) {
      inspection.threads.push_back({.state = {.id = record->id}});
    }
  }
  return inspection;
}

// We see a future or a stream being made to wait, but not whether a thread is blocked behind it.
Hold observeHold(const Wait& wait, const LaneState& lane, const ThreadState& thread, bool isQuiet) {
  if (lane.has(Trait::OrderedByStream)) {
    const bool native = thread.activity == Activity::Running ||
                        thread.activity == Activity::OnLock ||
                        thread.activity == Activity::KeepingGil;
    return native ? Hold::Likely : Hold::None;
  }
  if (thread.activity != Activity::OnLock || thread.stack.empty()) {
    return Hold::None;
  }
  // DDP waits for its gradients at the end of backward(), in C++.
  if (thread.stack[0].function == kRunBackwardFunction) {
    return wait.age >= kCertainAfter && isQuiet ? Hold::Certain : Hold::Likely;
  }
  return contains(thread.stack[0].file, "/torch/futures/") ? Hold::Likely : Hold::None;
}

Hint<Hold> guessHold(const Wait& wait, const LaneState& lane, const ThreadState& thread) {
  if (!lane.has(Trait::OrderedByStream)) {
    const bool awaits = thread.activity == Activity::OnLock && !thread.stack.empty() &&
                        contains(thread.stack[0].text, ".wait(") &&
                        !thread.stack[0].file.ends_with("/threading.py");
    return Hint(awaits ? Hold::Likely : Hold::None);
  }
  if (!waitsForDevice(thread.stack).guess() || thread.activity == Activity::Asleep) {
    return {};
  }
  // Only a wait for the whole device is sure to include a side stream.
  const bool reaches = !wait.onSideStream || thread.stack[0].file.ends_with("/cuda/__init__.py");
  return Hint(wait.age >= kCertainAfter && reaches ? Hold::Certain : Hold::Likely);
}

void settleHolds(const Inspection& inspection, Snapshot& snapshot) {
  for (Wait& wait : snapshot.waits) {
    if (wait.hold != Hold::Likely) {
      continue;
    }
    const auto isIt = [&](const Inspection::Thread& each) {
      return each.state.id == wait.call.thread;
    };
    const auto seen = std::find_if(inspection.threads.begin(), inspection.threads.end(), isIt);
    const auto isBlockedElsewhere = [&](const Wait& other) {
      return other.call.thread == wait.call.thread && other.kind == WaitKind::Loader;
    };
    const ThreadState* thread = snapshot.thread(wait.call.thread);
    const LaneState* lane = snapshot.lane(wait.lane);
    const bool free = seen == inspection.threads.end() || !seen->still || thread == nullptr ||
                      lane == nullptr ||
                      std::any_of(snapshot.waits.begin(), snapshot.waits.end(), isBlockedElsewhere);
    const Hold hold = free ? Hold::None : observeHold(wait, *lane, *thread, inspection.isQuiet);
    wait.holdBySource = free ? Hint<Hold>() : guessHold(wait, *lane, *thread);
    // A transfer that a stream waits for must not pass for one that nobody does.
    wait.hold = hold == Hold::None && wait.kind == WaitKind::Transfer ? Hold::Likely : hold;
  }
}

void addSourceLines(Stack& stack, std::map<std::string, std::string>& files) {
  for (Frame& frame : stack) {
    if ((!frame.user && &frame != stack.data()) || !frame.text.empty()) {
      continue;
    }
    const auto [file, isNew] = files.try_emplace(frame.file);
    if (isNew) {
      file->second = readFile(frame.file);
    }
    std::string_view rest = file->second;
    for (int32_t line = 1; line < frame.line && !rest.empty(); ++line) {
      const size_t end = rest.find('\n');
      rest.remove_prefix(end == std::string_view::npos ? rest.size() : end + 1);
    }
    frame.text = printable(trim(rest.substr(0, rest.find('\n'))), 160);
  }
}

} // namespace

Hint<bool> isInDebugger(const Stack& stack) {
  return Hint(std::any_of(stack.begin(), stack.end(), [](const Frame& frame) {
    const bool isPdb = frame.function == "interaction" &&
                       (contains(frame.file, "pdb") || contains(frame.file, "pudb"));
    return isPdb || frame.function.ends_with("do_wait_suspend"); // PyCharm and VS Code
  }));
}

Hint<bool> waitsForDevice(const Stack& stack) {
  constexpr auto kCalls = std::to_array<std::string_view>(
      {".item()", ".cpu()", ".tolist()", "ynchronize(", ".cuda()", ".to(device)"});
  const auto isThere = [&](std::string_view call) { return contains(stack[0].text, call); };
  return Hint(
      !stack.empty() &&
      (stack[0].function == "synchronize" || std::any_of(kCalls.begin(), kCalls.end(), isThere)));
}

Inspection inspect(Host& host, const ThreadRecords& records, bool withActivity, bool withWorkers) {
  const auto look = [&host, records, withActivity, withWorkers] {
    Inspection inspection = lookAtThreads(host, records, withActivity);
    inspection.workers = withWorkers ? findBusyWorkers(host) : inspection.workers;
    return inspection;
  };
  return askBounded("watchdog-look", 500, look).value_or(Inspection{});
}

void addSourceLines(Snapshot& snapshot) {
  auto withText = askBounded("watchdog-source", 200, [copy = snapshot]() mutable {
    std::map<std::string, std::string> files;
    addSourceLines(copy.crash.stack, files);
    for (Site& site : copy.sites) {
      addSourceLines(site.stack, files);
    }
    for (ThreadState& thread : copy.threads) {
      addSourceLines(thread.stack, files);
    }
    for (WorkerState& worker : copy.workers) {
      addSourceLines(worker.stack, files);
    }
    return std::move(copy);
  });
  if (withText) {
    snapshot = std::move(*withText);
  }
}

void addInspection(const Inspection& inspection, bool withActivity, Snapshot& snapshot) {
  for (const Inspection::Thread& thread : inspection.threads) {
    const bool matters = thread.state.main || thread.state.id != 0;
    if (matters || (!thread.state.stack.empty() && snapshot.threads.size() < kMostThreads)) {
      snapshot.threads.push_back(thread.state);
    }
    snapshot.inDebugger =
        Hint(snapshot.inDebugger.guess() || isInDebugger(thread.state.stack).guess());
  }
  snapshot.workers = inspection.workers;
  addSourceLines(snapshot);
  if (withActivity) {
    settleHolds(inspection, snapshot);
  }
  snapshot.othersMayCall = !inspection.knowsAllThreads;
  for (const Inspection::Thread& thread : inspection.threads) {
    const auto holdsIt = [&](const Wait& wait) {
      return wait.holdWithHints() != Hold::None && wait.call.thread == thread.state.id;
    };
    if (thread.mayCall && std::none_of(snapshot.waits.begin(), snapshot.waits.end(), holdsIt)) {
      snapshot.othersMayCall = true;
    }
  }
}

} // namespace watchdog
