#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/host/quarantine.h"
#include "core/model/snapshot.h"
#include "core/record/sites.h"

namespace watchdog {

// The core and the adapters reach Python through this interface. It outlives every thread.
class Host {
 public:
  struct ThreadStack {
    uint64_t ident = 0;
    Stack stack;
  };
  // Says whether a thread can run the user's code, and so might break a cycle of waits.
  enum class Duty : uint8_t {
    Unknown,
    Housekeeping, // The thread is a library's loop that runs none of the user's code.
    Idle, // The thread belongs to a pool that has nothing to do.
  };
  struct NamedThread {
    uint64_t ident = 0;
    int tid = 0;
    Duty duty = Duty::Unknown;
    std::string name;
    bool mayCatch = false; // A handler on the thread's stack may catch torch's timeout and go on.
    WATCHDOG_FIELDS(ident, tid, duty, name, mayCatch)
  };

  // A Lead points to a thread or a child process that the main thread waits for. See Awaited.
  struct Lead {
    std::string name;
    std::string shares;
    uint32_t depth = 0;
    int tid = 0;
    int pid = 0;
    bool isInPool = false; // The wait is for whichever workers of this pool have a task.
    WATCHDOG_FIELDS(name, shares, depth, tid, pid, isInPool)
  };
  struct InnerWaits {
    std::vector<Lead> leads;
    std::vector<WorkerState> workers; // These are of the DataLoader that is being fetched from.
    bool awaitsRequest = false; // The wait ends in a server's loop, or at an interactive prompt.
    bool awaitsWork = false; // The wait is for a lock, or for the result of a task.
    bool awaitsBuild = false; // The wait is for torch's FileBaton, which guards a build.
    bool joinsCall = false; // The main thread joins one that is in no wait by which threads idle.
    WATCHDOG_FIELDS(leads, workers, awaitsRequest, awaitsWork, awaitsBuild, joinsCall)
  };

  struct LogEntry {
    std::string text;
    std::string event; // The event and the report are empty for a plain line.
    std::string reportJson;
    bool isPrinted = false; // The text has already been written to stderr.
  };

  virtual ~Host() = default;

  // The methods from here on need no GIL. This one returns the calling thread's call site, or 0 if
  // the thread runs no Python.
  virtual SiteId currentSite(Sites& sites) = 0;
  // Returns what `retakeGil` needs, or null if this thread did not hold the GIL.
  virtual void* releaseGil() = 0;
  virtual void retakeGil(void* released) = 0;
  // Returns all Python stacks. With very many threads, only those in `inFull` are sure to be whole.
  virtual std::vector<ThreadStack> stacks(const std::vector<uint64_t>& inFull) = 0;
  // Returns a function that reads one thread's stack, cheaply enough to sample it.
  virtual std::function<Stack()> stackReader(uint64_t ident);
  virtual std::optional<WorkerState> workerAt(int pid) = 0;
  virtual uint64_t mainThread() = 0;
  virtual bool isFinalizing() = 0;
  // Signals the main thread, whose Python handler then raises our error as soon as it can.
  virtual void signalMainThread() = 0;
  // Makes that handler run once the main thread is back in Python, and interrupts no system call.
  virtual void signalMainThreadQuietly() {
    signalMainThread();
  }
  // Returns false if the job has taken or blocked our signal, or called enable() on another thread.
  virtual bool canSignalMainThread() = 0;

  // The methods from here on take the GIL, so they run on detached threads, and they do nothing
  // once Python is shutting down. This one lists Python's threads, or returns nothing if the list
  // may be incomplete. It also updates which functions count as KnownCode.
  virtual std::optional<std::vector<NamedThread>> threads() = 0;
  // Returns what only Python knows. `withActivity` adds the lock that the main thread polls for.
  virtual RankContext rankContext(bool withActivity) = 0;
  // Follows the main thread's wait through the process. This also works in the last exit hooks.
  virtual InnerWaits innerWaits() {
    return {};
  }
  // Returns the text of each frame's line, for source that Python holds in memory, as a notebook's.
  virtual std::vector<std::string> cachedLines(const Stack& frames) = 0;
  // Logs the entry through Python, unless a thread tired of waiting has set `taken` and printed it.
  virtual void log(const LogEntry& entry, std::atomic<bool>& taken) = 0;
  // Returns a connection to the program that reads this host's GPUs, which then watches the GPU
  // with this bus id. The caller owns the descriptor. -1 means that the program cannot be started.
  virtual int connectToDeviceReader(const std::string& /*gpu*/) {
    return -1;
  }
  // Makes Python refuse saves after the coming NCCL abort, and checks our signal handler.
  virtual void prepareForAbort() {}
  virtual void rescue(const std::string& reportJson) = 0;
  // Raises the error in a thread that our signal cannot reach. It does nothing if `isOver` is set
  // by the time that it has the GIL, because `ident` may then belong to another thread.
  virtual void raiseIn(
      uint64_t ident, std::string_view errorClass, const std::atomic<bool>* isOver) = 0;
  // Raises the error in a Ray actor's thread, but only while that thread is running a task.
  virtual void raiseInTask(uint64_t /*ident*/, std::string_view /*errorClass*/) {}

  Quarantine quarantine;
  std::atomic<bool> isCollectingGarbage{false};
  std::atomic<uint64_t> gilTurns{0}; // This counts the times that our own threads have got the GIL.
  // This is the steady time at which torch.save last began or wrote a record.
  std::atomic<Millis> saveProgressedAt{-kNever};
};

// Returns the Host of this process, which the bindings set as they load. A monitor is given its
// own, so that a test can run several.
Host& processHost();
void setProcessHost(Host& host);

// Lets go of the GIL for its lifetime, if its thread holds it: torch calls us with and without.
class GilReleased {
 public:
  GilReleased() : released_(processHost().releaseGil()) {}
  ~GilReleased() {
    if (released_ != nullptr) {
      processHost().retakeGil(released_);
    }
  }
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

 private:
  void* released_;
};

} // namespace watchdog
