// The half of NcclLane that runs on the job's own threads.
#include "nccl/nccl_lane.h"

#include "base/errand.h"
#include "base/text.h"
#include "intercept/errors.h"
#include "nccl/graphs.h"
#include "nccl/stream_work.h"

namespace watchdog {

std::shared_ptr<NcclLane> NcclLane::make(Origin origin, c10d::ProcessGroupNCCL& backend) {
  origin.info.base = backend.seqCollective_;
  return std::make_shared<NcclLane>(std::move(origin), backend);
}

NcclLane::NcclLane(Origin origin, c10d::ProcessGroupNCCL& backend)
    : BackendLane(std::move(origin)),
      poller(Poller::of(recorder)),
      backend_(backend),
      torchWatchdog_(backend) {
  torchTimeout = torchWatchdog_.timeout(backend);
  queues_[kSharedQueue].connected = backend.eagerInit_ || backend.seqCollective_ > 0;
  if (backend.seqP2P_ > 0) {
    transfers.loseCount();
  }
}

void NcclLane::useDevice(c10::DeviceIndex device) {
  const bool isFirst = device_.exchange(device) < 0;
  recorder->update([gpu = busIdOf(device), device](auto& standing) {
    standing.gpu = gpu;
    standing.device = static_cast<unsigned char>(device);
  });
  if (isFirst) {
    poller->add(self());
  }
}

void NcclLane::admit(const Signature& call, SiteId site, c10::DeviceIndex device) {
  // A barrier has no tensors, so its device is only a guess.
  if (const c10::DeviceIndex known = device_.load(std::memory_order_relaxed);
      known != device && (known < 0 || call.op != Op::Barrier)) [[unlikely]] {
    useDevice(device);
  }
  if (recorder->devicesPaused.load(std::memory_order_acquire)) [[unlikely]] {
    pollUntil(kNever, [&] { return !recorder->devicesPaused || !recorder->active; });
  }
  raiseIfFailed(call, site);
}

WorkPtr NcclLane::enter(Invocation& call, Batch batch) {
  const Signature& signature = call.request.signature;
  // Set-up, a barrier and a full launch queue all block the host in here.
  const Blocked blocked(*call.thread, batch.first, false);
  try {
    WorkPtr work = call.proceed();
    mark(batch, kEntered);
    return work;
  } catch (const std::exception& raised) {
    const bool refused = dynamic_cast<const c10::DistError*>(&raised) == nullptr ||
                         contains(raised.what(), "ncclInvalidArgument");
    const auto error = refused && !hasFailed()
                           ? std::current_exception()
                           : explained(std::current_exception(), batch.first, signature, call.site);
    withdraw(batch);
    std::rethrow_exception(error);
  }
}

std::shared_ptr<Flight> NcclLane::takeOff(
    decltype(Flight::calls) calls, const c10::cuda::CUDAStream& stream, Rank queue, bool async) {
  auto flight = std::make_shared<Flight>();
  flight->calls = std::move(calls);
  flight->device = stream.device_index();
  flight->queue = async ? Flight::queueOf(info.number, queue) : Flight::queueOf(stream);
  flight->torchTimeout = torchWatchdog_.timeout(backend_);
  flight->start = flight->ownStart.record(stream);
  poller->add(flight);
  return flight;
}

WorkPtr NcclLane::land(
    Flight& flight,
    WorkPtr work,
    const c10::cuda::CUDAStream& stream,
    const Signature& call,
    SiteId site) {
  const auto* launched = dynamic_cast<c10d::ProcessGroupNCCL::WorkNCCL*>(work.get());
  if (launched == nullptr) {
    // It ran on the caller's stream.
    for (const Flight::Call& each : flight.calls) {
      mark(each.batch, awaitedBy(stream));
    }
    setLastCallOn(stream, flight.calls.back().batch.first);
    flight.land(flight.ownEnd.record(stream));
    raiseIfFailed(call, site); // an abort may be what let it return
    return work;
  }
  flight.torchEnd = launched->ncclEndEvent_;
  flight.land(launched->ncclEndEvent_ ? launched->ncclEndEvent_->event() : nullptr);
  return c10::make_intrusive<StreamWork>(std::move(work), flight, call, site);
}

// The call meets no peer until the graph is replayed.
WorkPtr NcclLane::runCaptured(Invocation& call, const c10::cuda::CUDAStream& stream) {
  const auto plan = GraphPlan::on(stream);
  if (!plan) {
    return call.proceed();
  }
  plan->add(self(), call, stream);
  return isCoalescing() ? call.proceed() : plan->launched(*this, call.proceed(), stream);
}

WorkPtr NcclLane::run(Invocation& call) {
  Request& request = call.request;
  request.tag = 0; // NCCL pairs transfers by their order alone
  request.signature.timed = false; // and has one timeout for all calls
  const Signature& signature = request.signature;
  const bool transfers = isTransfer(signature.op);
  const auto stream = c10::cuda::getCurrentCUDAStream(request.device);
  admit(signature, call.site, stream.device_index());
  if (isEstimating) [[unlikely]] {
    return call.proceed();
  }
  if (captureOf(stream) != 0) {
    return runCaptured(call, stream);
  }
  const bool coalescing = isCoalescing();
  const Rank queueKey =
      transfers && !coalescing && !backend_.eagerInit_ ? signature.peer : kSharedQueue;
  std::unique_lock lock(callersMutex_);
  Queue& queue = queues_[queueKey];
  Record base{.behind = lastCallOn(stream)};
  // A record holds one link. A queued call that was awaited may have ended unseen, and the stream's
  // latest call comes after it anyway.
  const auto queued = request.async && queue.last && !coalescing ? read(queue.last) : std::nullopt;
  const bool streamIsLater = queued && queued->has(kAwaited) && base.behind &&
                             base.behind.lane() == info.number && isPending(base.behind);
  base.behind = queued && queued->isPending() && !streamIsLater ? queue.last : base.behind;
  base.marks =
      (std::exchange(queue.connected, true) ? 0 : kConnecting) | (request.async ? 0 : kAwaited);
  const Batch batch = begin(request, credit(call, base), backend_.seqCollective_, true);
  // The graph knows the order of a lane's collectives, but not of its transfers.
  queue.last = transfers ? batch.first : Ticket{};
  const bool endIsSeen = coalescing && inBlock_;
  if (endIsSeen) {
    block_.push_back({self(), batch});
  }
  lock.unlock();
  if (coalescing) {
    WorkPtr work = enter(call, batch); // which claims to be complete
    mark(batch, endIsSeen ? 0 : kDone);
    return work;
  }
  const auto flight = takeOff({{self(), batch}}, stream, queueKey, request.async);
  try {
    return land(*flight, enter(call, batch), stream, signature, call.site);
  } catch (...) {
    if (!flight->launched) {
      flight->land(nullptr);
    }
    throw;
  }
}

void NcclLane::openBlock() {
  const std::lock_guard lock(callersMutex_);
  inBlock_ = true;
}

WorkPtr NcclLane::closeBlock(const std::function<WorkPtr()>& endCoalescing) {
  std::unique_lock lock(callersMutex_);
  inBlock_ = false;
  auto calls = std::exchange(block_, {});
  const auto first = calls.empty() ? std::nullopt : read(calls.front().batch.first);
  lock.unlock();
  if (device_ < 0) {
    return endCoalescing();
  }
  const auto stream = c10::cuda::getCurrentCUDAStream(device_);
  if (!first) {
    const auto plan = GraphPlan::on(stream);
    return plan ? plan->launched(*this, endCoalescing(), stream) : endCoalescing();
  }
  const auto flight = takeOff(std::move(calls), stream, kSharedQueue, backend_.coalescedAsync_);
  WorkPtr work;
  try {
    const Blocked blocked(recorder->thread(), flight->calls.back().batch.first, false);
    work = endCoalescing();
  } catch (...) {
    flight->land(nullptr);
    raiseIfFailed(first->signature, first->site);
    throw;
  }
  return land(*flight, std::move(work), stream, first->signature, first->site);
}

Batch NcclLane::beginReplayed(Request request, const Record& base) {
  // Torch does not count replays, so our count leaves its count here.
  return begin(request, base, UINT64_MAX, true);
}

} // namespace watchdog
