#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/host/host.h"
#include "core/record/lane.h"
#include "core/record/thread_record.h"

namespace watchdog {

using ThreadRecords = std::vector<std::shared_ptr<ThreadRecord>>;

// A look at the process's threads, taken without their help and without disturbing them.
struct Inspection {
  struct Thread {
    ThreadState state;
    int tid = 0;
    bool still = false; // at the same place in two looks
    bool mayCall = true; // unless a wait holds it
    bool mayCatch = false;
    Ticket awaitedFuture; // of this call
    Ticket readsBehind;
  };
  std::vector<Thread> threads;
  std::vector<WorkerState> workers;
  bool knowsAllThreads = false;
  bool isGilKept = false;
};

// Takes a bounded time, whatever the process is doing. `withActivity` adds a second look.
Inspection inspect(
    Host& host,
    const ThreadRecords& records,
    const Lanes& lanes,
    bool withActivity,
    bool withWorkers);

// The traffic of each lane on which a call has lasted for a while. It takes a bounded time.
std::map<LaneId, Traffic> inspectTraffic(Lanes lanes, const std::vector<Wait>& waits);

// Adds the threads to a snapshot taken after the inspection, and settles which of its waits hold a
// thread.
void addInspection(const Inspection& inspection, bool withActivity, Snapshot& snapshot);

// Only a debugger that somebody can type into counts, as of the last call of Host::threads.
bool isInDebugger(const Stack& stack);
// These take a bounded time.
bool isStillInDebugger(Host& host);
Stack mainStack(Host& host);

} // namespace watchdog
