// This file has the methods of NcclLane that run on the job's own threads.
#include "adapters/c10d/nccl/nccl_lane.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <bit>

#include "adapters/c10d/common/errors.h"
#include "adapters/c10d/nccl/graphs.h"
#include "adapters/c10d/nccl/stream_work.h"
#include "core/base/detached.h"

namespace watchdog {
namespace {

constexpr Millis kNoOwnTimeout = -1;

// Returns whether aborting this communicator may break others, as happens when NCCL shares
// resources between splits. Torch does not say which group was split from which, so all groups that
// can be split count as related.
bool sharesAbort(const BackendLane::Origin& origin, const NcclBackend& backend) {
  const auto shares = [](const auto& lane) {
    return lane->has(Trait::SharesAbort) && !lane->closed;
  };
  return origin.group.lock()->getBoundDeviceId().has_value() &&
         (backend.quirks().sharesWithChildren ||
          std::ranges::any_of(origin.recorder->lanes(), shares));
}

// NCCL launches nothing for an empty collective of these kinds, so no other rank has to make it.
bool isDiscarded(const Signature& call) {
  return call.bytes == 0 &&
         (call.op == Op::AllReduce || call.op == Op::AllGather || call.op == Op::ReduceScatter ||
          call.op == Op::Broadcast || call.op == Op::Reduce);
}

// An empty gather or scatter may or may not reach NCCL, depending on how torch implements it.
bool mayBeDiscarded(const Signature& call) {
  return call.bytes == 0 && (call.op == Op::Gather || call.op == Op::Scatter);
}

bool launchesBlock() {
  static const bool blocks = c10::utils::get_env("CUDA_LAUNCH_BLOCKING").value_or("0") != "0";
  return blocks;
}

} // namespace

std::shared_ptr<NcclLane> NcclLane::make(Origin origin, std::unique_ptr<NcclBackend> backend) {
  watchExtensions(origin.recorder);
  origin.info.base = backend->collectiveCount();
  if (sharesAbort(origin, *backend)) {
    origin.info.traits.add(Trait::SharesAbort);
  }
  const bool mayHaveMissedTransfers = origin.mayHaveMissedTransfers;
  auto lane = std::make_shared<NcclLane>(std::move(origin), std::move(backend));
  if (lane->backend_->hasMadeTransfers().value_or(mayHaveMissedTransfers)) {
    lane->transfers.loseCount();
  }
  return lane;
}

NcclLane::NcclLane(Origin origin, std::unique_ptr<NcclBackend> backend)
    : BackendLane(std::move(origin)),
      poller(Poller::of(recorder)),
      quirks(backend->quirks()),
      backend_(std::move(backend)),
      wasUsedUnwatched_(backend_->callCount() > 0),
      seenCalls_(backend_->callCount()) {
  torchTimeout = backend_->timeout(kNoOwnTimeout);
  lingersAfterTimeout = quirks.lingersAfterTimeout;
  const auto devices = backend_->devices();
  queues_[kSharedQueue].connected = !devices.empty();
  if (!devices.empty() && recorder->processState().device < 0) {
    noteDevice(*recorder, devices.front());
  }
}

void NcclLane::useDevice(c10::DeviceIndex device) {
  const c10::DeviceIndex before = device_.exchange(device);
  if (before != device) {
    noteDevice(*recorder, device);
  }
  if (before < 0) {
    poller->add(self());
  }
}

bool NcclLane::place(Request& request, bool hasPairCommunicator) {
  const c10::DeviceIndex known = device_.load(std::memory_order_relaxed);
  // A barrier has no tensors, so its device is only a guess.
  const bool isGuess = request.signature.op == Op::Barrier;
  if (known >= 0 && (known == request.device || isGuess)) [[likely]] {
    request.device = known;
    return true;
  }
  request.device = request.device >= 0 ? request.device : c10::cuda::current_device();
  const auto own = hasPairCommunicator ? std::vector<c10::DeviceIndex>{} : backend_->devices();
  if (own.empty() || std::find(own.begin(), own.end(), request.device) != own.end()) {
    useDevice(request.device);
    return true;
  }
  useDevice(known >= 0 ? known : own.front());
  if (isGuess) {
    request.device = device_;
    return true;
  }
  recorder->update(
      [gpu = busIdOf(request.device)](auto& processState) { processState.otherGpu = gpu; });
  return false;
}

void NcclLane::admit(const Signature& call, SiteId site) {
  if (recorder->devicesPaused.load(std::memory_order_acquire)) [[unlikely]] {
    pollUntil(
        kNever, [&] { return !recorder->devicesPaused || !recorder->active || isMonitorLost(); });
  }
  raiseIfFailed(call, site);
}

template <typename Launch>
WorkPtr NcclLane::launch(const Launch& inBackend) {
  ++launches_;
  const auto leave = c10::make_scope_exit([&] {
    seenCalls_.store(backend_->callCount(), std::memory_order_release);
    --launches_;
    // A communicator made after the abort launches a kernel that blocks exit, so we abort again.
    if (ending_ == Ending::Abort) [[unlikely]] {
      abortAgain();
    }
  });
  return inBackend();
}

WorkPtr NcclLane::passOn(Invocation& call) {
  return launch([&] { return call.proceed(); });
}

WorkPtr NcclLane::enter(Invocation& call, Batch batch) {
  const Signature& signature = call.request.signature;
  // The thread is marked as blocked, as set-up, a barrier or a full launch queue can block it here.
  const Blocked blocked(*call.thread, batch.first, false);
  try {
    WorkPtr work = passOn(call);
    if (signature.bytes == Signature::kIncomparable) [[unlikely]] {
      withdraw(batch); // This empty collective only set up the communicator, so we forget it.
    }
    mark(batch, kEntered);
    return work;
  } catch (const std::exception& raised) {
    const bool hasCause = hasFailed() || backend_->isFailure(raised) ||
                          read(batch.first).value_or(Record{}).has(kOnOtherGpu);
    const auto error = hasCause
                           ? explained(std::current_exception(), batch.first, signature, call.site)
                           : std::current_exception();
    withdraw(batch);
    std::rethrow_exception(error);
  }
}

std::shared_ptr<PendingKernel> NcclLane::beforeLaunch(
    decltype(PendingKernel::calls) calls,
    const c10::cuda::CUDAStream& stream,
    Rank queue,
    bool async,
    Millis askedTimeout,
    bool needsOwnStart) {
  auto kernel = std::make_shared<PendingKernel>();
  kernel->calls = std::move(calls);
  kernel->device = stream.device_index();
  kernel->queue =
      async ? PendingKernel::queueOf(info.number, queue) : PendingKernel::queueOf(stream);
  kernel->torchTimeout = backend_->timeout(askedTimeout);
  kernel->isAsync = async;
  // Torch's events come with its Work, too late for a launch that blocks until its kernel has run.
  if (needsOwnStart || !backend_->lendsStarts() || quirks.blocksInWait || launchesBlock()) {
    kernel->start = kernel->ownStart.record(stream);
  }
  poller->add(kernel);
  return kernel;
}

WorkPtr NcclLane::afterLaunch(
    PendingKernel& kernel,
    WorkPtr work,
    const c10::cuda::CUDAStream& stream,
    const Signature& call,
    SiteId site) {
  std::optional<c10::cuda::CUDAStream> endsOn;
  const bool needsWait = work && backend_->borrowEvents(*work, kernel.borrowed, endsOn);
  endsOn = needsWait ? endsOn : stream;
  const bool isOnCallersStream = endsOn == stream;
  if (isOnCallersStream) {
    for (const PendingKernel::Call& each : kernel.calls) {
      mark(each.batch, kAwaited);
    }
    setLastCallOn(stream, kernel.calls.back().batch.first);
  }
  cudaEvent_t end = kernel.borrowed.end;
  kernel.afterLaunch(end == nullptr && endsOn ? kernel.ownEnd.record(*endsOn) : end);
  if (isOnCallersStream) {
    raiseIfFailed(call, site); // The call may have returned only because NCCL was aborted.
  }
  if (!needsWait) {
    return work;
  }
  if (kernel.torchTimeout != kNever && replacesDeadline()) {
    backend_->resetTimeout(*work, kernel.torchTimeout);
  }
  return c10::make_intrusive<StreamWork>(std::move(work), kernel, call, site);
}

// A call that is captured in a CUDA graph does not run now, so it is recorded at each replay.
WorkPtr NcclLane::runCaptured(Invocation& call, const c10::cuda::CUDAStream& stream, Rank queue) {
  wasCaptured_ = true;
  const auto plan = GraphPlan::on(stream);
  if (!plan) {
    // We cannot see this graph's replays. We chose not to follow the capture, or it bypassed
    // torch.cuda.CUDAGraph, or it is a conditional node's body, which allows none of our nodes.
    loseCount();
    GraphPlan::noteUnseenCall(recorder);
    return passOn(call);
  }
  const bool coalescing = backend_->isCoalescing();
  // `runsOn` stays unset for a send or receive, which need not run in order with earlier calls, and
  // in a coalescing block, whose stream is known only at its end.
  std::optional<c10::cuda::CUDAStream> runsOn;
  if (!coalescing && !isTransfer(call.request.signature.op)) {
    runsOn = call.request.async ? asyncStream(stream.device_index(), queue) : stream;
  }
  plan->add(self(), call, stream, runsOn);
  return coalescing ? passOn(call) : afterCapture(*plan, passOn(call), stream, queue);
}

std::optional<c10::cuda::CUDAStream> NcclLane::asyncStream(
    c10::DeviceIndex device, Rank queue) const {
  const auto peer = std::ranges::find(info.globalRanks, queue) - info.globalRanks.begin();
  return backend_->asyncStream(device, queue == kSharedQueue ? -1 : peer);
}

WorkPtr NcclLane::afterCapture(
    GraphPlan& plan, WorkPtr work, const c10::cuda::CUDAStream& stream, Rank queue) const {
  auto runsOn = work ? backend_->streamOf(*work) : stream;
  runsOn = runsOn ? runsOn : asyncStream(stream.device_index(), queue);
  return plan.launched(*this, std::move(work), stream, runsOn);
}

// Even an empty collective waits for the other ranks if it is the group's first, because that sets
// up the communicator. It is numbered during that wait, and matches any call of the other ranks.
bool NcclLane::takesNumber(Request& request) {
  if (mayBeDiscarded(request.signature)) {
    loseCount();
  }
  if (!isDiscarded(request.signature)) {
    return true;
  }
  request.signature.bytes = Signature::kIncomparable;
  const std::lock_guard lock(callersMutex_);
  return !queues_[kSharedQueue].connected;
}

// A launch may block while NCCL connects the ranks, which it does on the first use of a peer or an
// algorithm. NCCL chooses the algorithm by size, dtype and operator, so each new mix may block.
bool NcclLane::mayBlockInLaunch(const Signature& call) {
  const uint64_t form = mix(mix(static_cast<uint64_t>(call.op), call.dtype), call.reduceOp);
  const uint64_t kind =
      mix(mix(form, call.peer), std::bit_width(static_cast<uint64_t>(call.bytes)));
  return call.op == Op::Barrier || launchedKinds_.insert(kind).second;
}

// Torch's start event fires only after the group's previous call, so it does not show when this
// rank was ready. We add our own event only if the poller has lately seen an async call running.
bool NcclLane::hidesArrival(const Queue& queue, Ticket lastOnStream) const {
  return queue.lastAsync && queue.lastAsync.bits != lastOnStream.bits &&
         isPending(queue.lastAsync) &&
         steadyMillis() - asyncSeenAt.load(std::memory_order_relaxed) < kWaitShareWindow;
}

WorkPtr NcclLane::run(Invocation& call) {
  Request& request = call.request;
  const Signature& signature = request.signature;
  const bool transfers = isTransfer(signature.op);
  const bool coalescing = backend_->isCoalescing();
  const bool hasPairCommunicator = transfers && !coalescing && quirks.hasPairCommunicators;
  // NCCL ignores tags, and pairs sends with receives by their order on one communicator.
  request.tag = hasPairCommunicator ? kUnbatchedTag : 0;
  // The watchdog enforces a call's own timeout, as it does the group's.
  request.signature.timed = false;
  const bool isOnOwnGpu = place(request, hasPairCommunicator);
  admit(signature, call.site);
  checkCount();
  if (isEstimating || (signature.bytes == 0 && !takesNumber(request))) [[unlikely]] {
    return passOn(call);
  }
  if (!request.parts.empty()) {
    const auto kept = std::remove_if(request.parts.begin(), request.parts.end(), isDiscarded);
    request.parts.erase(kept, request.parts.end());
  }
  const auto stream = c10::cuda::getCurrentCUDAStream(request.device);
  const Rank queueKey = hasPairCommunicator ? signature.peer : kSharedQueue;
  if (captureOf(stream) != 0) {
    return runCaptured(call, stream, queueKey);
  }
  std::unique_lock lock(callersMutex_);
  Queue& queue = queues_[queueKey];
  Record base{.behind = lastCallOn(stream)};
  const bool timesArrival = request.async && hidesArrival(queue, base.behind);
  // `behind` can name only one call that this one is queued behind. If the current stream has
  // waited for `queue.last`, the stream's own latest call comes later still, so we name that one.
  const auto queued = request.async && queue.last && !coalescing ? read(queue.last) : std::nullopt;
  const bool streamIsLater = queued && queued->has(kAwaited) && base.behind &&
                             base.behind.lane() == info.number && isPending(base.behind);
  base.behind = queued && queued->isPending() && !streamIsLater ? queue.last : base.behind;
  const bool connects =
      isOnOwnGpu ? !std::exchange(queue.connected, true) : !quirks.refusesOtherGpu;
  base.marks = (connects ? kConnecting : 0) | (isOnOwnGpu ? 0 : kOnOtherGpu) |
               (request.async ? 0 : kAwaited) | (quirks.blocksInWait ? kTimedOnlyInWait : 0) |
               (request.hasList && !quirks.flattensLists ? kRunsByRank : 0);
  const bool mayOverlap = request.async || stream.id() != 0; // The default stream has id 0.
  base.phase = mayOverlap && !transfers ? recorder->journal.phase() : 0;
  const uint64_t count = backend_->collectiveCount();
  const Batch batch = begin(request, credit(call, base), count, true);
  queue.lastAsync = request.async ? batch.first : queue.lastAsync;
  // We note only a send or receive as the last call, as collectives are ordered by their numbers.
  queue.last = transfers ? batch.first : Ticket{};
  const bool mayBlock = mayBlockInLaunch(signature) || connects;
  const bool endIsSeen = coalescing && block_.isOpen;
  if (endIsSeen) {
    block_.calls.push_back({self(), batch});
    block_.async = block_.async || request.async;
    block_.mayBlock = block_.mayBlock || mayBlock;
  }
  lock.unlock();
  if (coalescing && (transfers || !quirks.launchesInBlock)) {
    // Inside a coalescing block, the Work falsely reports completion.
    WorkPtr work = enter(call, batch);
    mark(batch, endIsSeen ? 0 : kDone);
    return work;
  }
  // Each part of a coalesced call is a launch of its own, and the Work has the last one's events.
  const auto kernel = beforeLaunch(
      {{self(), batch}}, stream, queueKey, request.async, request.timeout,
      mayBlock || timesArrival || batch.size > 1);
  if (const Millis given = recorder->givenTimeout(*this); quirks.timesLaunches && given != kNever &&
                                                          given > kernel->torchTimeout &&
                                                          replacesDeadline()) {
    // Torch gets twice our timeout, so it ends a blocked launch only if our monitor has died.
    call.setTimeout(2 * given);
  }
  try {
    WorkPtr work = enter(call, batch);
    // Torch may run a list as a block, whose end event is not on a synchronous call's stream.
    if (!work && !request.hasList) {
      backend_->borrowEventsOfLast(count + 1, kernel->borrowed);
    }
    return afterLaunch(*kernel, std::move(work), stream, signature, call.site);
  } catch (...) {
    if (!kernel->launched) {
      kernel->afterLaunch(nullptr);
    }
    throw;
  }
}

void NcclLane::openBlock() {
  const std::lock_guard lock(callersMutex_);
  block_.isOpen = true;
}

WorkPtr NcclLane::closeBlock(const std::function<WorkPtr()>& endCoalescing) {
  std::unique_lock lock(callersMutex_);
  Block block = std::exchange(block_, {});
  lock.unlock();
  checkCount();
  if (device_ < 0) {
    return launch(endCoalescing);
  }
  const auto stream = c10::cuda::getCurrentCUDAStream(device_);
  if (block.calls.empty()) {
    const auto plan = GraphPlan::on(stream);
    return plan ? afterCapture(*plan, launch(endCoalescing), stream, kSharedQueue)
                : launch(endCoalescing);
  }
  const Ticket last = block.calls.back().batch.first;
  const Record record = read(last).value_or(Record{});
  const auto kernel = beforeLaunch(
      std::move(block.calls), stream, kSharedQueue, block.async, kNoOwnTimeout, block.mayBlock);
  WorkPtr work;
  try {
    const Blocked blocked(recorder->thread(), last, false);
    work = launch(endCoalescing);
  } catch (...) {
    kernel->afterLaunch(nullptr);
    raiseIfFailed(record.signature, record.site);
    throw;
  }
  return afterLaunch(*kernel, std::move(work), stream, record.signature, record.site);
}

Batch NcclLane::beginReplayed(Request request, const Record& base, c10::DeviceIndex device) {
  useDevice(device);
  checkCount();
  // Torch does not count replayed collectives, so UINT64_MAX stands for its count being unknown.
  return begin(request, base, UINT64_MAX, true);
}

void NcclLane::blockUntilEnded(Ticket ticket) {
  pollUntil(kNever, [&] {
    poller->poll();
    return !isPending(ticket) || hasFailed() || !replacesDeadline();
  });
}

} // namespace watchdog
