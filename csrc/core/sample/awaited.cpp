#include "core/sample/awaited.h"

#include <algorithm>

#include "core/base/detached.h"
#include "core/base/process.h"
#include "core/base/text.h"
#include "core/sample/activity.h"

namespace watchdog {
namespace {

constexpr size_t kMostAwaited = 32;

// Python names the threads and processes that the main thread waits for. This class adds their
// stacks, and the child processes that only the kernel shows.
class AwaitedList {
 public:
  AwaitedList(Host& host, const std::vector<Inspection::Thread>& threads)
      : host_(host), threads_(threads) {}

  std::vector<Awaited> follow(const std::vector<Host::Lead>& leads) {
    const Inspection::Thread* main =
        findFirst(threads_, [](auto& each) { return each.state.main; });
    if (leads.empty() && main != nullptr) {
      addChildrenOf(taskFolder(main->tid), 0);
    }
    std::vector<size_t> idle;
    for (size_t at = 0; at < leads.size() && all_.size() < kMostAwaited; ++at) {
      const size_t index = all_.size();
      const bool isLeaf = at + 1 == leads.size() || leads[at + 1].depth <= leads[at].depth;
      add(leads[at], isLeaf);
      if (leads[at].isInPool && isLeaf && all_.size() == index + 1 &&
          std::ranges::none_of(all_[index].stack, isProgram) &&
          all_[index].activity != Activity::Running) {
        idle.push_back(index);
      }
    }
    // A pool's idle workers matter only if all are idle, since its task has then been lost.
    if (std::ssize(idle) < std::ranges::count_if(leads, &Host::Lead::isInPool)) {
      for (auto each = idle.rbegin(); each != idle.rend(); ++each) {
        all_.erase(all_.begin() + static_cast<ptrdiff_t>(*each));
      }
    }
    return std::move(all_);
  }

 private:
  void add(const Host::Lead& lead, bool isLeaf) {
    Awaited awaited{printable(lead.name, 100), printable(lead.shares, 20), lead.depth, lead.pid};
    const auto thread = std::ranges::find(threads_, lead.tid, &Inspection::Thread::tid);
    if (lead.pid != 0) {
      describeProcess(awaited);
    } else if (lead.tid != 0 && thread != threads_.end()) {
      awaited.activity = thread->state.activity;
      awaited.stack = thread->state.stack;
    }
    all_.push_back(std::move(awaited));
    if (isLeaf) {
      addChildrenOf(
          lead.pid != 0 ? cat("/proc/", lead.pid, "/task/", lead.pid) : taskFolder(lead.tid),
          lead.depth + 1);
    }
  }

  void describeProcess(Awaited& awaited) const {
    const std::string folder = cat("/proc/", awaited.pid);
    const ProcessStat stat = readStat(folder);
    awaited.name += cat(' ', awaited.pid);
    if (stat.state == 0 || stat.state == 'Z' || stat.state == 'T') {
      awaited.name += stat.state == 'T' ? " (stopped by a signal)" : " (ended)";
      return;
    }
    awaited.activity = activityAt(folder);
    awaited.stack = host_.workerAt(awaited.pid).value_or(WorkerState{}).stack;
    // A forked child's outer frames are those of its parent.
    const auto start = std::ranges::find_if(awaited.stack, [](const Frame& each) {
      return each.function == "_bootstrap" && each.file.ends_with("/multiprocessing/process.py");
    });
    awaited.stack.erase(start, awaited.stack.end());
    if (awaited.stack.empty()) {
      awaited.name += cat(" (", printable(stat.name), ')');
    }
  }

  void addChildrenOf(const std::string& folder, uint32_t depth) {
    for (const int pid : awaitedChildren(folder)) {
      if (all_.size() < kMostAwaited) {
        add({.name = "child process", .depth = depth, .pid = pid}, true);
      }
    }
  }

  Host& host_;
  const std::vector<Inspection::Thread>& threads_;
  std::vector<Awaited> all_;
};

// Merges `numbered`, which has all of the DataLoader's workers with their worker ids, into `busy`,
// which has the stacks of those with a task.
void numberWorkers(std::vector<WorkerState> numbered, std::vector<WorkerState>& busy) {
  for (WorkerState& worker : numbered) {
    if (const auto seen = std::ranges::find(busy, worker.pid, &WorkerState::pid);
        seen != busy.end()) {
      seen->number = worker.number;
      seen->batches = worker.batches;
      worker = std::move(*seen);
      busy.erase(seen);
    }
  }
  busy.insert(busy.begin(), numbered.begin(), numbered.end());
}

} // namespace

void followMainThread(Host& host, Inspection& inspection) {
  static OneAtATime python;
  if (!inspection.isPythonLate) {
    inspection.innerWaits =
        python.ask("watchdog-gil", kGilPatience, [&host] { return host.innerWaits(); });
  }
  const Host::InnerWaits inner = inspection.innerWaits.value_or(Host::InnerWaits{});
  numberWorkers(inner.workers, inspection.workers);
  const auto awaitsChild = [](const Inspection::Thread& each) {
    return each.state.main && each.state.activity == Activity::AwaitingChild;
  };
  if (inner.leads.empty() && std::ranges::none_of(inspection.threads, awaitsChild)) {
    return;
  }
  const auto follow = [&host, threads = inspection.threads, leads = inner.leads] {
    return AwaitedList(host, threads).follow(leads);
  };
  inspection.awaited =
      askBounded("watchdog-look", kReadPatience, follow).value_or(std::vector<Awaited>{});
}

} // namespace watchdog
