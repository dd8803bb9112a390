#pragma once

#include <list>

#include "core/monitor/runtime.h"
#include "process.h"

namespace watchdog::simulation {

class Cluster;
class Node;
struct Group;

// What a simulated program gets in place of watchdog.HangError. It is no std::exception, so that
// only programs catch it.
struct Raised {
  std::shared_ptr<Incident> incident; // Null stands for an error of torch's or the user's own.
};

// One rank's share of a collective.
struct Work {
  enum class State : uint8_t { Pending, Done, Failed, Garbage };
  Group* group = nullptr;
  std::shared_ptr<class BackendLane> lane;
  Batch batch;
  Signature signature;
  SiteId site = 0;
  uint64_t slot = 0;
  State state = State::Pending;
};

// The lane of a made-up backend, which acts like Gloo or like NCCL.
class BackendLane : public Lane {
 public:
  BackendLane(LaneInfo laneInfo, Node& owner, Group& group)
      : Lane(std::move(laneInfo)), owner_(owner), group_(group) {}
  void release() override;
  void retire() override;
  void standDown() override {
    hasStoodDown = true;
  }
  bool refresh() override;

  bool hasStoodDown = false;
  Millis releasedAt = kNever;

 private:
  Node& owner_;
  Group& group_;
};

// One rank: a process with the real watchdog in it, and stand-ins for Python and torch. Programs
// call its methods as a training script would call torch's.
class Node : public Process, public Host {
 public:
  struct Error {
    Millis at = 0;
    std::shared_ptr<Incident> incident;
  };
  struct Logged {
    Millis at = 0;
    std::string event;
    std::string text;
  };

  Node(Cluster& itsCluster, Rank itsRank, int itsHost);
  // Runs enable(), the program and Python's exit hooks on the main thread.
  void start(const std::function<void(Node&)>& program);

  // ---- What a program can do. Most of these throw Raised.

  // Joins the channel and makes all of the cluster's groups, as init_process_group and new_group
  // do.
  void init();
  void joinChannel();
  void makeGroups();
  void destroyWorld();
  Work& launch(int group, Op op, uint16_t marks = kEntered);
  // Blocks as Work.wait() does on Gloo, or as .item() does on a GPU.
  void wait(Work& work);
  void call(int group, Op op = Op::AllReduce) {
    wait(launch(group, op));
  }
  void fence();
  // Runs Python code, which a signal can interrupt.
  void compute(Millis time, const std::string& function = "compute");
  // Runs native code that keeps the GIL, and that no signal interrupts.
  void keepGil(Millis time);
  // Writes a checkpoint, and makes progress all the while.
  void save(Millis time);
  // Ends the main thread with a ValueError, unless the program catches it.
  [[noreturn]] static void fail() {
    throw Raised();
  }
  // Runs the body in `try`, and returns whether it raised.
  bool catches(const std::function<void()>& body);
  // The thread ends at the first error, as one of Python's does.
  void spawn(std::function<void()> body);
  void disable();

  // ---- What happened.

  std::shared_ptr<BackendLane> lane(int group) const;
  // Returns the report of the first error, which must have been the watchdog's.
  const Report& report() const;

  Cluster& cluster;
  const Rank rank;
  Settings settings;
  Millis rescueTakes = 0;
  bool takesSignals = true;
  std::string script = "train.py";
  Runtime runtime; // This stays set after disable().
  std::vector<Error> errors;
  std::vector<Logged> logged;
  int signals = 0;
  int saves = 0; // This counts the saves that were finished.
  int rescues = 0;
  Millis rescuingSince = kNever;
  bool isSaving = false;
  bool hasFinished = false; // The program has returned without an error.
  bool isAccountedFor = false; // The cluster has seen the process end.
  std::list<Work> works;

 private:
  void swapGlobals() override;
  void onGone() override;

  SiteId currentSite(Sites& sites) override;
  void* releaseGil() override;
  void retakeGil(void* released) override;
  std::vector<ThreadStack> stacks(const std::vector<uint64_t>& inFull) override;
  std::optional<WorkerState> workerAt(int pid) override;
  uint64_t mainThread() override;
  bool isFinalizing() override;
  void signalMainThread() override;
  bool canSignalMainThread() override;
  std::optional<std::vector<NamedThread>> threads() override;
  RankContext rankContext(bool withActivity) override;
  std::vector<std::string> cachedLines(const Stack& frames) override;
  void log(const LogEntry& entry, std::atomic<bool>& taken) override;
  void prepareForAbort() override;
  void rescue(const std::string& reportJson) override;
  void raiseIn(
      uint64_t ident, std::string_view errorClass, const std::atomic<bool>* isOver) override;

  ThreadRecord& thread() const;
  void becomePythonThread();
  void enterFunction(const std::string& function, KnownCode known = KnownCode::None);
  void runPython(Millis time);
  void handleSignal();
  void takeGil();
  [[noreturn]] void raise(const std::shared_ptr<Incident>& incident);
  [[noreturn]] void raiseInCall(const std::shared_ptr<Incident>& incident, SiteId site);
  void waitOnHost(Work& work);
  void waitForDevice(Work& work);
  void runExitHooks(const std::optional<Raised>& uncaught);

  Runtime global_;
  bool isFaulted_ = false;
  bool isRunning_ = false;
  std::map<uint64_t, Stack> stacks_; // The key is the thread's ident.
  uint64_t lastIdent_ = 0;
  int generation_ = 0; // This counts the calls of destroyWorld().
  std::map<int, std::shared_ptr<BackendLane>> lanes_;
  bool isSignalPending_ = false;
  bool isGilKept_ = false;
  bool isFinalizing_ = false;
};

} // namespace watchdog::simulation
