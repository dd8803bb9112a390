#pragma once

#include <memory>
#include <vector>

#include "core/host/host.h"
#include "core/record/thread_record.h"

namespace watchdog {

using ThreadRecords = std::vector<std::shared_ptr<ThreadRecord>>;

// A look at the process's threads, taken without their help and without disturbing them.
struct Inspection {
  struct Thread {
    ThreadState state;
    bool still = false; // at the same place in two looks
    bool mayCall = true;
  };
  std::vector<Thread> threads;
  std::vector<WorkerState> workers;
  bool knowsAllThreads = false;
  bool isQuiet = false; // no thread of the job was running
};

// Takes a bounded time, whatever the process is doing. `withActivity` adds a second look.
Inspection inspect(Host& host, const ThreadRecords& records, bool withActivity, bool withWorkers);

// Adds the threads to a snapshot taken after the inspection, reads the source lines of its stacks,
// and settles which of its waits hold a thread.
void addInspection(const Inspection& inspection, bool withActivity, Snapshot& snapshot);

void addSourceLines(Snapshot& snapshot);

Hint<bool> isInDebugger(const Stack& stack);
// Whether the line at the top of the stack is one that makes the host wait for its GPU.
Hint<bool> waitsForDevice(const Stack& stack);

} // namespace watchdog
