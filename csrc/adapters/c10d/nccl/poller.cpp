#include "adapters/c10d/nccl/poller.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <set>

#include "adapters/c10d/nccl/nccl_lane.h"
#include "core/base/detached.h"
#include "core/base/fault.h"

namespace watchdog {
namespace {

constexpr const char* kPollerName = "watchdog-cuda";
constexpr int kPollsPerTending = 4;

// Keeps torch from reusing the kernel's events for another call. If torch has released them
// already, the call has ended, and we forget them.
void holdBorrowedEvents(PendingKernel& kernel) {
  TorchEvents& events = kernel.borrowed;
  if (events.isLent) {
    events.owner = events.lender.lock();
    if (!events.owner) {
      events.start = kernel.end = nullptr;
    }
  }
}

// A kernel without our own start event has not started while its launch blocks, because such a
// launch blocks only when the GPU's queue is full.
bool hasStarted(const PendingKernel& kernel) {
  return kernel.start != nullptr ? hasHappened(kernel.start)
                                 : kernel.isSeenLaunched && hasHappened(kernel.borrowed.start);
}

void markProgress(const PendingKernel::Call& call) {
  const Milestones* own = call.milestones;
  if (own == nullptr || own->start.word == nullptr || own->start.isPassed()) {
    call.lane->mark(call.batch, own != nullptr && own->hasEnded() ? kDone : kStarted);
  }
}

} // namespace

std::shared_ptr<Poller> Poller::of(const std::shared_ptr<Recorder>& recorder) {
  static auto* const latest = new std::weak_ptr<Poller>; // The lock of Groups guards this pointer.
  auto poller = latest->lock();
  if (!poller || poller->recorder_ != recorder) {
    forgetLastCalls();
    *latest = poller = std::make_shared<Poller>(recorder);
  }
  return poller;
}

void Poller::add(std::shared_ptr<NcclLane> lane) {
  const std::lock_guard lock(mutex_);
  lanes_.push_back(std::move(lane));
  try {
    if (!running_) {
      startDetached(kPollerName, [self = shared_from_this()] { self->run(); });
      running_ = true;
    }
  } catch (const std::system_error& error) {
    lanes_.clear();
    reportFault(kPollerName, error.what());
  }
}

void Poller::add(std::shared_ptr<PendingKernel> kernel) {
  const std::lock_guard lock(mutex_);
  if (running_) {
    arrivals_.push_back(std::move(kernel));
  }
}

// Marks a kernel's calls as keeping the rank waiting once the caller's stream has reached them. An
// asynchronous call may start much later than that, if it is queued behind its group's last one.
void Poller::noteArrival(PendingKernel& kernel) {
  if (kernel.hasArrived || kernel.start == nullptr ||
      std::ranges::count(queuesNotReached_, kernel.queue) > 0) {
    return;
  }
  recorder_->queryingSince = steadyMillis();
  kernel.hasArrived = !kernel.graph && hasHappened(kernel.start);
  if (!kernel.hasArrived) {
    queuesNotReached_.push_back(kernel.queue);
    return;
  }
  for (const PendingKernel::Call& call : kernel.calls) {
    call.lane->mark(call.batch, kHolds);
  }
}

// Marks the progress of a kernel's calls, and returns whether the kernel has ended.
bool Poller::advance(PendingKernel& kernel, std::vector<uint64_t>& busyQueues) {
  if (std::find(busyQueues.begin(), busyQueues.end(), kernel.queue) != busyQueues.end()) {
    noteArrival(kernel);
    return false;
  }
  recorder_->queryingSince = steadyMillis();
  if (kernel.isSeenLaunched && hasHappened(kernel.end)) {
    for (const PendingKernel::Call& call : kernel.calls) {
      call.lane->finish(call.batch, kernel.startedAt != 0 ? kernel.startedAt : INT64_MAX);
    }
    return true;
  }
  // A kernel holds up its queue only once it is launched. Until then, other threads can pass it.
  if (kernel.isSeenLaunched) {
    busyQueues.push_back(kernel.queue);
  }
  if (kernel.startedAt == 0 && hasStarted(kernel)) {
    kernel.startedAt = steadyMicros();
  }
  if (kernel.startedAt != 0) {
    std::ranges::for_each(kernel.calls, markProgress);
    if (kernel.isAsync) {
      kernel.calls.front().lane->asyncSeenAt.store(steadyMillis(), std::memory_order_relaxed);
    }
  }
  return false;
}

// A kernel that has no end event counts as ended, unless a fault of the GPU is why it has none.
void Poller::noteLaunches() {
  std::set<c10::DeviceIndex> toProbe;
  for (const auto& kernel : kernels_) {
    if (!kernel->isSeenLaunched && kernel->launched.load(std::memory_order_acquire)) {
      kernel->isSeenLaunched = true;
      holdBorrowedEvents(*kernel);
      if (kernel->end == nullptr) {
        toProbe.insert(kernel->device);
      }
    }
  }
  std::ranges::for_each(toProbe, probeGpu);
}

void Poller::advanceAll() {
  std::optional<c10::cuda::CUDAGuard> guard;
  const c10::DeviceIndex device = kernels_.front()->device;
  try {
    guard.emplace(device);
  } catch (const c10::Error&) {
    probeGpu(device);
    if (hasGpuFailed()) {
      return;
    }
    throw;
  }
  const RelaxedCapture relaxed;
  noteLaunches();
  std::vector<uint64_t> busyQueues;
  queuesNotReached_.clear();
  std::erase_if(kernels_, [&](const auto& kernel) { return advance(*kernel, busyQueues); });
}

// Discards the calls on a failed GPU, which never end and must not be recorded as finished.
void Poller::voidPendingKernels() {
  for (const auto& kernel : std::exchange(kernels_, {})) {
    for (const PendingKernel::Call& call : kernel->calls) {
      call.lane->checkBackend();
      call.lane->mark(call.batch, kVoid);
    }
  }
}

bool Poller::poll() {
  const std::unique_lock polling(polling_, std::try_to_lock);
  if (!polling) {
    return false;
  }
  {
    const std::lock_guard lock(mutex_);
    std::move(arrivals_.begin(), arrivals_.end(), std::back_inserter(kernels_));
    arrivals_.clear();
  }
  if (kernels_.empty()) {
    return true;
  }
  // We go from newest to oldest, so that each group ends up with the timeout of its oldest call.
  for (auto kernel = kernels_.rbegin(); kernel != kernels_.rend(); ++kernel) {
    if ((*kernel)->torchTimeout != kNever) {
      (*kernel)->calls.front().lane->torchTimeout = (*kernel)->torchTimeout;
    }
  }
  recorder_->queryingSince = steadyMillis();
  if (!hasGpuFailed()) {
    advanceAll();
  }
  recorder_->queryingSince = kNever;
  if (hasGpuFailed()) {
    voidPendingKernels();
  }
  return true;
}

bool Poller::tendLanes() {
  std::unique_lock lock(mutex_);
  const auto lanes = lanes_;
  lock.unlock();
  recorder_->tendingSince = steadyMillis();
  std::vector<std::shared_ptr<NcclLane>> ended;
  std::ranges::remove_copy_if(lanes, std::back_inserter(ended), &NcclLane::tend);
  recorder_->tendingSince = kNever;
  lock.lock();
  std::erase_if(lanes_, [&](const auto& lane) { return std::ranges::count(ended, lane) > 0; });
  return running_ = !lanes_.empty();
}

void Poller::run() {
  {
    // Without a device, this thread's first CUDA call would take memory on device 0.
    std::unique_lock lock(mutex_);
    const c10::DeviceIndex device = lanes_.front()->device();
    lock.unlock();
    succeeded(cudaSetDevice(device));
  }
  try {
    for (int turn = 0; turn % kPollsPerTending != 0 || tendLanes(); ++turn) {
      failIfInjected(kPollerName);
      recorder_->pollClock.sleepUntilNextPoll();
      if (recorder_->active) {
        poll();
      }
    }
  } catch (const std::exception& error) {
    // The watchdog then turns off, and torch's own timeouts apply again.
    reportFault(kPollerName, error.what());
    const std::lock_guard lock(mutex_);
    lanes_.clear();
    running_ = false;
  }
  dropPendingKernels();
}

// Pending kernels own their groups, which own this poller, so they must be dropped to free it.
void Poller::dropPendingKernels() {
  const std::lock_guard polling(polling_);
  std::unique_lock lock(mutex_);
  if (!running_) {
    const auto arrivals = std::exchange(arrivals_, {});
    lock.unlock(); // Destroying one of torch's CUDA events can block.
    kernels_.clear();
  }
}

} // namespace watchdog
