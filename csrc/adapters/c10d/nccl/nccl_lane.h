#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_set>

#include "adapters/c10d/common/backend_lane.h"
#include "adapters/c10d/nccl/nccl_backend.h"
#include "adapters/c10d/nccl/poller.h"

namespace watchdog {

class GraphPlan;

// Watches one NCCL backend. Its calls run on the GPU after the host has moved on, so CUDA events
// tell how far they have got. Only an abort frees a thread that waits for them.
class NcclLane final : public BackendLane {
 public:
  static constexpr Traits kTraits = {
      Trait::OrderedByStream, Trait::ComparesNothing, Trait::BuffersSends, Trait::DumpsAtTimeout};

  static std::shared_ptr<NcclLane> make(Origin origin, std::unique_ptr<NcclBackend> backend);
  NcclLane(Origin origin, std::unique_ptr<NcclBackend> backend);

  static std::vector<std::shared_ptr<NcclLane>> openIn(const Recorder& recorder);
  // Call this when a graph is replayed that was captured while the watchdog was off. That graph may
  // hold calls of any group that was in use by then, so those groups stop comparing their calls.
  static void noteUnseenReplay(const Recorder& recorder);
  // Makes C++ extensions tell us when they take a communicator or a graph. A newly loaded extension
  // may have taken one already, so all open groups then stop comparing their calls between ranks.
  static void watchExtensions(const std::shared_ptr<Recorder>& recorder);

  void checkBackend() override;
  void release() override;
  void retire() override;
  void standDown() override;
  bool isDrained() const override {
    return aborted_;
  }
  bool refresh() override;
  bool dumpAsAtTimeout(bool withStacks) override;

  // Shuts down this process group. From version 2.32 on, NCCL's shutdown waits for the other ranks,
  // so this returns early once a diagnosed hang means that they may never come.
  void shutDown(const c10::intrusive_ptr<c10d::ProcessGroup>& group);

  // NCCL must not free a communicator that the job is shrinking. This returns false if we have
  // aborted it already, and otherwise keeps us from doing so until allowAbort().
  bool holdOffAbort();
  void allowAbort();

  // Stops comparing this group's calls between ranks, because we may miss some of this rank's.
  void loseCount();

  // Call these as torch's coalescing manager opens and ends, since its end bypasses the dispatcher.
  void openBlock();
  WorkPtr closeBlock(const std::function<WorkPtr()>& endCoalescing);

  // This is true inside torch's time estimator, whose calls reach no peer and so are not recorded.
  static inline thread_local bool isEstimating = false;

  // Raises if the group has failed, and holds the call back while the ranks prepare to abort.
  void admit(const Signature& call, SiteId site);
  Batch beginReplayed(Request request, const Record& base, c10::DeviceIndex device);
  // Blocks until the call ends, the group fails, or the watchdog stops enforcing the timeout. This
  // runs ahead of torch's blocking wait(), which would apply torch's own timeout.
  void blockUntilEnded(Ticket ticket);
  // Postpones torch's timeouts and collects NCCL's errors. Returns false once no longer needed.
  bool tend();
  // Returns whether the GPU has finished the group's earlier collectives and started this one.
  bool hasReached(uint64_t seq) const;
  c10::DeviceIndex device() const {
    return device_;
  }
  std::shared_ptr<NcclLane> self() {
    return std::static_pointer_cast<NcclLane>(shared_from_this());
  }

  const std::shared_ptr<Poller> poller;
  const NcclBackend::Quirks quirks;
  // This is the steady time at which the poller last found an asynchronous call running.
  std::atomic<Millis> asyncSeenAt{-kNever};

 private:
  // Holds the state of the calls that share one of torch's streams and communicators.
  struct Queue {
    bool connected = false;
    Ticket last;
    Ticket lastAsync;
  };
  static constexpr Rank kSharedQueue = kNoRank;

  struct Block {
    bool isOpen = false;
    bool async = false;
    bool mayBlock = false;
    decltype(PendingKernel::calls) calls;
  };

  // Ending says what has claimed the communicators. An abort and a shutdown each free them, so only
  // one may run. No abort may begin while the job shrinks the group.
  enum class Ending : uint8_t { None, Abort, Shutdown, Shrink };

  WorkPtr run(Invocation& call) override;
  void noteGraphTaken(const void* graph);
  void noteCommunicatorTaken(const void* backend);
  bool mayBeAPeersFault(const std::exception_ptr& error) const override;
  // Stops comparing this group's calls if the backend has counted one that we did not intercept.
  void checkCount();
  // Returns false if the GPU has failed, and then stops watching all NCCL groups. It can block.
  bool checkGpu() const;
  void outliveCountdown(const c10::intrusive_ptr<c10d::Backend>& alive);
  WorkPtr runCaptured(Invocation& call, const c10::cuda::CUDAStream& stream, Rank queue);
  std::optional<c10::cuda::CUDAStream> asyncStream(c10::DeviceIndex device, Rank queue) const;
  WorkPtr afterCapture(
      GraphPlan& plan, WorkPtr work, const c10::cuda::CUDAStream& stream, Rank queue) const;
  // Returns whether an empty collective gets a sequence number.
  bool takesNumber(Request& request);
  // Hands the call to the backend without recording it.
  WorkPtr passOn(Invocation& call);
  WorkPtr enter(Invocation& call, Batch batch);
  // Returns false for a call on another GPU than that of the group's communicator.
  bool place(Request& request, bool hasPairCommunicator);
  void useDevice(c10::DeviceIndex device);
  std::shared_ptr<PendingKernel> beforeLaunch(
      decltype(PendingKernel::calls) calls,
      const c10::cuda::CUDAStream& stream,
      Rank queue,
      bool async,
      Millis askedTimeout,
      bool needsOwnStart);
  WorkPtr afterLaunch(
      PendingKernel& kernel,
      WorkPtr work,
      const c10::cuda::CUDAStream& stream,
      const Signature& call,
      SiteId site);
  // Returns whether this call's launch may block the host for another reason than a full GPU queue,
  // as when NCCL connects. The caller must hold `callersMutex_`.
  bool mayBlockInLaunch(const Signature& call);
  // Returns whether an asynchronous call needs an event that shows when its caller's stream reached
  // it. The caller must hold `callersMutex_`.
  bool hidesArrival(const Queue& queue, Ticket lastOnStream) const;
  // Returns whether torch's timeout may be postponed, because our monitor thread enforces one.
  bool replacesDeadline() const;
  bool isMonitorLost() const;
  // Runs a backend function that may block in NCCL. It then updates `seenCalls_`, so that
  // checkCount() does not take the function's calls for ones that bypassed us.
  template <typename Launch>
  WorkPtr launch(const Launch& inBackend);
  void abort();
  void abortAgain();
  void leaveCallsToShutdown();
  // Selects the job's GPU on a thread of the watchdog, which would otherwise take memory on GPU 0.
  void setDeviceOfThread() const;
  void setSilent(bool silent);
  Ticket oldestPending() const;

  // The backend is only sure to be alive during a call, or while lockBackend() holds it.
  const std::unique_ptr<NcclBackend> backend_;
  const bool wasUsedUnwatched_;
  std::atomic<bool> wasCaptured_{false}; // A CUDA graph holds one of the group's calls.
  // This is the backend's call count after our last launch. A higher one means a call bypassed us.
  std::atomic<uint64_t> seenCalls_;
  std::atomic<c10::DeviceIndex> device_{-1};
  std::atomic<Ending> ending_{Ending::None};
  std::atomic<bool> aborted_{false};
  std::atomic<bool> isLeaked_{false};
  std::atomic<int> launches_{0}; // This counts the launches that are under way.
  Millis launchSeenAt_ = kNever; // Only the poller's thread uses this.
  // None of the next three locks is taken under another, and each is taken before torch's locks.
  // The first is held for the whole of an abort, which may never end, so only aborts take it.
  std::mutex abortMutex_;
  std::mutex silenceMutex_; // This guards the settings of torch's own watchdog.
  // This guards the members below. It is never held while the backend runs a call.
  std::mutex callersMutex_;
  std::map<Rank, Queue> queues_;
  Block block_;
  std::unordered_set<uint64_t> launchedKinds_;
};

} // namespace watchdog
