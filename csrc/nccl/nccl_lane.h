#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "intercept/backend_lane.h"
#include "nccl/poller.h"
#include "nccl/torch_watchdog.h"

namespace watchdog {

// An NCCL backend. Its calls run behind the host, so events tell how far they have got, and only
// an abort frees whoever waits for them.
class NcclLane final : public BackendLane {
 public:
  static std::shared_ptr<NcclLane> make(Origin origin, c10d::ProcessGroupNCCL& backend);
  NcclLane(Origin origin, c10d::ProcessGroupNCCL& backend);

  void release() override;
  void retire() override;
  void standDown() override;
  bool refresh() override {
    return poller->poll();
  }
  bool isBeyondRepair() const override {
    return hasFailed() && !aborted_;
  }

  // The calls of a coalescing block are launched at its end, which passes no operator.
  void openBlock();
  bool isCoalescing() const {
    return backend_.coalescing_state_ != 0;
  }
  WorkPtr closeBlock(const std::function<WorkPtr()>& endCoalescing);

  // While torch estimates how long calls would take, this thread's calls meet no peer.
  static inline thread_local bool isEstimating = false;

  // Raises if the call may not be made, and waits while a verdict is under way.
  void admit(const Signature& call, SiteId site, c10::DeviceIndex device);
  // Records a call of a graph that is about to be replayed.
  Batch beginReplayed(Request request, const Record& base);
  // The poller's routine work. Returns false once the lane needs no more of it.
  bool tend();
  // Whether the device has nothing left to do before the group's collective of this number.
  bool hasReached(uint64_t seq) const;
  c10::DeviceIndex device() const {
    return device_;
  }
  std::shared_ptr<NcclLane> self() {
    return std::static_pointer_cast<NcclLane>(shared_from_this());
  }

  const std::shared_ptr<Poller> poller;

 private:
  // The calls that share one of torch's streams and communicators.
  struct Queue {
    bool connected = false;
    Ticket last;
  };
  static constexpr Rank kSharedQueue = kNoRank;

  WorkPtr run(Invocation& call) override;
  WorkPtr runCaptured(Invocation& call, const c10::cuda::CUDAStream& stream);
  WorkPtr enter(Invocation& call, Batch batch);
  void useDevice(c10::DeviceIndex device);
  std::shared_ptr<Flight> takeOff(
      decltype(Flight::calls) calls, const c10::cuda::CUDAStream& stream, Rank queue, bool async);
  WorkPtr land(
      Flight& flight,
      WorkPtr work,
      const c10::cuda::CUDAStream& stream,
      const Signature& call,
      SiteId site);
  void reportAsyncError(c10d::ProcessGroupNCCL& backend, Ticket ticket);
  Ticket oldestPending() const;
  c10::intrusive_ptr<c10d::ProcessGroupNCCL> lockNccl() const;

  c10d::ProcessGroupNCCL& backend_; // only for use during a call, which keeps it alive
  TorchWatchdog torchWatchdog_;
  std::atomic<c10::DeviceIndex> device_{-1};
  std::atomic<bool> aborting_{false};
  std::atomic<bool> aborted_{false};
  std::mutex callersMutex_;
  std::map<Rank, Queue> queues_;
  bool inBlock_ = false;
  decltype(Flight::calls) block_;
};

} // namespace watchdog
