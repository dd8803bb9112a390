#include "nccl/poller.h"

#include <algorithm>

#include "base/errand.h"
#include "base/fault.h"
#include "nccl/nccl_lane.h"

namespace watchdog {
namespace {

constexpr const char* kPollerName = "watchdog-cuda";
constexpr Millis kPollEvery = 25;
constexpr int kPollsPerTending = 8;

} // namespace

std::shared_ptr<Poller> Poller::of(const std::shared_ptr<Recorder>& recorder) {
  static auto* const latest = new std::weak_ptr<Poller>; // guarded by the lock of Groups
  auto poller = latest->lock();
  if (!poller || poller->recorder_ != recorder) {
    *latest = poller = std::make_shared<Poller>(recorder);
  }
  return poller;
}

void Poller::add(std::shared_ptr<NcclLane> lane) {
  const std::lock_guard lock(mutex_);
  lanes_.push_back(std::move(lane));
  if (!std::exchange(running_, true)) {
    startErrand(kPollerName, [self = shared_from_this()] { self->run(); });
  }
}

void Poller::add(std::shared_ptr<Flight> flight) {
  const std::lock_guard lock(mutex_);
  if (running_) {
    arrivals_.push_back(std::move(flight));
  }
}

void Poller::setBlindSince(Millis since) {
  recorder_->devicesBlindSince.store(since, std::memory_order_relaxed);
}

// Returns whether the flight is over.
bool Poller::advance(Flight& flight, std::vector<uint64_t>& busyQueues) {
  if (std::find(busyQueues.begin(), busyQueues.end(), flight.queue) != busyQueues.end()) {
    return false;
  }
  setBlindSince(steadyMillis());
  if (flight.launched.load(std::memory_order_acquire) && hasHappened(flight.end)) {
    for (const Flight::Call& call : flight.calls) {
      call.lane->finish(call.batch, flight.startedNanos != 0 ? flight.startedNanos : INT64_MAX);
    }
    return true;
  }
  busyQueues.push_back(flight.queue);
  if (flight.startedNanos == 0 && hasHappened(flight.start)) {
    flight.startedNanos = steadyNanos();
  }
  const uint32_t progress = flight.progress != nullptr ? *flight.progress : 0;
  for (const Flight::Call& call : flight.calls) {
    if (flight.startedNanos != 0 && progress >= call.startsAt) {
      call.lane->mark(call.batch, progress >= call.endsAt ? kDone : kStarted);
    }
  }
  return false;
}

void Poller::poll() {
  const std::unique_lock polling(polling_, std::try_to_lock);
  if (!polling) {
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    std::move(arrivals_.begin(), arrivals_.end(), std::back_inserter(flights_));
    arrivals_.clear();
  }
  if (flights_.empty()) {
    return;
  }
  const RelaxedCapture relaxed;
  std::vector<uint64_t> busyQueues;
  std::erase_if(flights_, [&](const auto& flight) { return advance(*flight, busyQueues); });
  setBlindSince(kNever);
  // A lane's oldest call comes last, and its timeout is the one that counts.
  for (auto flight = flights_.rbegin(); flight != flights_.rend(); ++flight) {
    if ((*flight)->torchTimeout != kNever) {
      (*flight)->calls.front().lane->torchTimeout = (*flight)->torchTimeout;
    }
  }
}

bool Poller::tendLanes() {
  std::unique_lock lock(mutex_);
  const auto lanes = lanes_;
  lock.unlock();
  setBlindSince(steadyMillis());
  std::vector<std::shared_ptr<NcclLane>> ended;
  std::copy_if(lanes.begin(), lanes.end(), std::back_inserter(ended), [](const auto& lane) {
    return !lane->tend();
  });
  setBlindSince(kNever);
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
  for (int turn = 0; turn % kPollsPerTending != 0 || tendLanes(); ++turn) {
    failIfInjected(kPollerName);
    sleepFor(kPollEvery);
    if (recorder_->active) {
      poll();
    }
  }
  // Flights own their lanes, which own this poller.
  const std::lock_guard polling(polling_);
  const std::lock_guard lock(mutex_);
  if (!running_) {
    arrivals_.clear();
    flights_.clear();
  }
}

} // namespace watchdog
