#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "adapters/c10d/nccl/pending_kernel.h"
#include "core/record/recorder.h"

namespace watchdog {

// Runs the thread that asks CUDA how far each call has got. Those queries can block, which is why
// the monitor does not make them. The thread runs while an open NCCL group has made a call.
class Poller : public std::enable_shared_from_this<Poller> {
 public:
  static std::shared_ptr<Poller> of(const std::shared_ptr<Recorder>& recorder);
  explicit Poller(std::shared_ptr<Recorder> recorder) : recorder_(std::move(recorder)) {}

  void add(std::shared_ptr<NcclLane> lane);
  void add(std::shared_ptr<PendingKernel> kernel);
  // Queries CUDA now, on the calling thread. Returns false if another thread is doing so.
  bool poll();

 private:
  void run();
  void dropPendingKernels();
  void voidPendingKernels();
  void advanceAll();
  void noteLaunches();
  bool advance(PendingKernel& kernel, std::vector<uint64_t>& busyQueues);
  void noteArrival(PendingKernel& kernel);
  bool tendLanes();

  const std::shared_ptr<Recorder> recorder_;
  std::mutex mutex_; // This guards the next three members, and the start of the thread.
  std::vector<std::shared_ptr<PendingKernel>> arrivals_;
  std::vector<std::shared_ptr<NcclLane>> lanes_;
  bool running_ = false;
  // This guards the rest. It is held during CUDA calls, which can block, so callers use try_lock.
  std::mutex polling_;
  std::vector<std::shared_ptr<PendingKernel>> kernels_;
  std::vector<uint64_t> queuesNotReached_;
};

} // namespace watchdog
