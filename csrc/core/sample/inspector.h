#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/host/host.h"
#include "core/record/lane.h"
#include "core/record/thread_record.h"

namespace watchdog {

using ThreadRecords = std::vector<std::shared_ptr<ThreadRecord>>;

// An Inspection is a look at the process's threads, taken without their help.
struct Inspection {
  struct Thread {
    ThreadState state;
    int tid = 0;
    bool still = false; // The thread's stack was the same in two looks.
    bool mayCall = true; // The thread may make a call, unless it turns out to be blocked in one.
    bool mayCatch = false;
    Ticket awaitedFuture; // The thread sleeps on the future of this call.
    Ticket readsBehind;
  };
  std::vector<Thread> threads;
  std::vector<WorkerState> workers;
  // followMainThread() fills in these two. `innerWaits` stays empty if the GIL is not free in time.
  std::optional<Host::InnerWaits> innerWaits;
  std::vector<Awaited> awaited;
  bool knowsAllThreads = false;
  bool isPythonLate = false; // Python has not answered in time, perhaps for want of a CPU.
  bool isGilKept = false; // Python is late because a thread does not let go of the GIL.
};

// Looks at all threads within a bounded time. `withActivity` also asks the kernel what each does.
Inspection inspect(
    Host& host,
    const ThreadRecords& records,
    const Lanes& lanes,
    bool withActivity,
    bool withWorkers);

// Reads the stacks of this rank's DataLoader workers that have a task. This may block.
std::vector<WorkerState> findBusyWorkers(Host& host);

// Reads, within a bounded time, the socket traffic of each group whose call has lasted a while.
std::map<LaneId, Traffic> inspectTraffic(Lanes lanes, const std::vector<Wait>& waits);

// Adds the inspected threads to a snapshot that was taken after the inspection, and decides which
// of the snapshot's waits block a thread.
void addInspection(const Inspection& inspection, bool withActivity, Snapshot& snapshot);

// Asks Python and the kernel for the facts behind clues, such as variables and file locks. Each
// source has a time limit, after which its facts are left out.
RankContext inspectRankContext(Host& host, const Inspection& inspection, bool withActivity);
void addInspected(RankContext inspected, bool isWitness, RankContext& recorded);

// Says whether the stack is at a debugger's prompt that somebody can type into.
bool isInDebugger(const Stack& stack);
// These two return within a bounded time, even if a thread keeps the GIL.
bool isStillInDebugger(Host& host);
Stack mainStack(Host& host);

} // namespace watchdog
