#include "adapters/c10d/nccl/poller.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>

#include "adapters/c10d/nccl/nccl_lane.h"
#include "core/base/detached.h"
#include "core/base/fault.h"

namespace watchdog {
namespace {

constexpr const char* kPollerName = "watchdog-cuda";
constexpr Millis kPollEvery = 50;
constexpr int kPollsPerTending = 4;

} // namespace

std::shared_ptr<Poller> Poller::of(const std::shared_ptr<Recorder>& recorder) {
  static auto* const latest = new std::weak_ptr<Poller>; // guarded by the lock of Groups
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

void Poller::add(std::shared_ptr<Flight> flight) {
  const std::lock_guard lock(mutex_);
  if (running_) {
    arrivals_.push_back(std::move(flight));
  }
}

// Returns whether the flight is over.
bool Poller::advance(Flight& flight, std::vector<uint64_t>& busyQueues) {
  if (std::find(busyQueues.begin(), busyQueues.end(), flight.queue) != busyQueues.end()) {
    return false;
  }
  recorder_->queryingSince = steadyMillis();
  const bool launched = flight.launched.load(std::memory_order_acquire);
  if (launched && flight.end == nullptr) {
    probeGpu(flight.device); // a fault may be why the end could not be recorded
  }
  if (launched && hasHappened(flight.end)) {
    for (const Flight::Call& call : flight.calls) {
      call.lane->finish(call.batch, flight.startedNanos != 0 ? flight.startedNanos : INT64_MAX);
    }
    return true;
  }
  // While its thread is blocked in set-up, other threads' calls can overtake it.
  if (launched) {
    busyQueues.push_back(flight.queue);
  }
  if (flight.startedNanos == 0 && hasHappened(flight.start)) {
    flight.startedNanos = coarseNanos();
  }
  for (const Flight::Call& call : flight.calls) {
    if (flight.startedNanos != 0 && (call.start.word == nullptr || call.start.isPassed())) {
      call.lane->mark(call.batch, call.end.isPassed() ? kDone : kStarted);
    }
  }
  return false;
}

void Poller::advanceAll() {
  std::optional<c10::cuda::CUDAGuard> guard;
  const c10::DeviceIndex device = flights_.front()->device;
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
  std::vector<uint64_t> busyQueues;
  std::erase_if(flights_, [&](const auto& flight) { return advance(*flight, busyQueues); });
}

// The calls on a failed GPU never end, and must not pass for finished.
void Poller::voidFlights() {
  for (const auto& flight : std::exchange(flights_, {})) {
    for (const Flight::Call& call : flight->calls) {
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
    std::move(arrivals_.begin(), arrivals_.end(), std::back_inserter(flights_));
    arrivals_.clear();
  }
  if (flights_.empty()) {
    return true;
  }
  // A lane's oldest call comes last, and its timeout is the one that counts.
  for (auto flight = flights_.rbegin(); flight != flights_.rend(); ++flight) {
    if ((*flight)->torchTimeout != kNever) {
      (*flight)->calls.front().lane->torchTimeout = (*flight)->torchTimeout;
    }
  }
  recorder_->queryingSince = steadyMillis();
  if (!hasGpuFailed()) {
    advanceAll();
  }
  recorder_->queryingSince = kNever;
  if (hasGpuFailed()) {
    voidFlights();
  }
  return true;
}

bool Poller::tendLanes() {
  std::unique_lock lock(mutex_);
  const auto lanes = lanes_;
  lock.unlock();
  recorder_->tendingSince = steadyMillis();
  std::vector<std::shared_ptr<NcclLane>> ended;
  std::copy_if(lanes.begin(), lanes.end(), std::back_inserter(ended), [](const auto& lane) {
    return !lane->tend();
  });
  recorder_->tendingSince = kNever;
  lock.lock();
  std::erase_if(lanes_, [&](const auto& lane) {
    return std::find(ended.begin(), ended.end(), lane) != ended.end();
  });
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
      sleepFor(kPollEvery);
      if (recorder_->active) {
        poll();
      }
    }
  } catch (const std::exception& error) {
    reportFault(kPollerName, error.what()); // the monitor then gives torch its deadlines back
    const std::lock_guard lock(mutex_);
    lanes_.clear();
    running_ = false;
  }
  dropFlights();
}

// Flights own their lanes, which own this poller.
void Poller::dropFlights() {
  const std::lock_guard polling(polling_);
  std::unique_lock lock(mutex_);
  if (!running_) {
    const auto arrivals = std::exchange(arrivals_, {});
    lock.unlock(); // destroying one of torch's events can block
    flights_.clear();
  }
}

} // namespace watchdog
