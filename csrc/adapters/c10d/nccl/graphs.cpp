#include "adapters/c10d/nccl/graphs.h"

#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <algorithm>
#include <iterator>
#include <numeric>

#include "adapters/c10d/common/forwarding_work.h"
#include "adapters/c10d/nccl/nccl_lane.h"
#include "core/base/detached.h"
#include "core/host/host.h"

namespace watchdog {
namespace {

// This is cuStreamWriteValue32's type. We do not link the driver, so as to load without a GPU.
using WriteValue = int (*)(cudaStream_t stream, uint64_t address, uint32_t value, unsigned flags);

// Graphs write their progress to this many counters in host memory. Once all are in use, a further
// graph is only seen to start and to end as a whole.
constexpr size_t kProgressWords = 16'384;

struct Captures {
  std::mutex mutex; // This guards all members, and is held while the first capture is prepared.
  std::map<uint64_t, std::shared_ptr<GraphPlan>> open;
  bool prepared = false;
  WriteValue writeValue = nullptr;
  Milestone trial; // We add no node to the job's graphs until our test graph has written this.
  std::vector<uint32_t*> freeWords;
};

Captures& captures() {
  static auto* const instance = new Captures;
  return *instance;
}

// Launches a test graph that writes `trial` to host memory. We test in a graph of our own, because
// a write that the driver refused would spoil the job's graph.
bool launchTrial(WriteValue writeValue, Milestone trial) {
  cudaStream_t stream = nullptr;
  if (!succeeded(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking))) {
    return false;
  }
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  const auto address = reinterpret_cast<uintptr_t>(trial.word);
  // A write outside a graph is tested too, since each replay resets its counters that way.
  bool works = writeValue(stream, address, 0, 0) == 0 &&
               succeeded(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  if (works) {
    works = writeValue(stream, address, trial.value, 0) == 0;
    works = succeeded(cudaStreamEndCapture(stream, &graph)) && works &&
            succeeded(cudaGraphInstantiateWithFlags(&instance, graph, 0)) &&
            succeeded(cudaGraphLaunch(instance, stream));
  }
  // CUDA frees each of these only once the launch has ended.
  succeeded(instance != nullptr ? cudaGraphExecDestroy(instance) : cudaSuccess);
  succeeded(graph != nullptr ? cudaGraphDestroy(graph) : cudaSuccess);
  succeeded(cudaStreamDestroy(stream));
  return works;
}

uint32_t* takeWord() {
  const std::lock_guard lock(captures().mutex);
  auto& words = captures().freeWords;
  if (words.empty() || !captures().trial.isPassed()) {
    return nullptr;
  }
  uint32_t* word = words.back();
  words.pop_back();
  *word = 0;
  return word;
}

bool writeWord(const c10::cuda::CUDAStream& stream, const uint32_t* word, uint32_t value) {
  const c10::cuda::CUDAGuard guard(stream.device_index());
  return word == nullptr ||
         captures().writeValue(stream.stream(), reinterpret_cast<uintptr_t>(word), value, 0) == 0;
}

// Returns whether the call cannot end on this rank until all members have started it. A list or an
// all_to_all may give a member nothing to send.
bool needsAllMembers(const Request& call) {
  const Op op = call.signature.op;
  if (op == Op::AllToAll) {
    return !call.recvBytes.empty() && std::ranges::min(call.recvBytes) > 0;
  }
  return call.signature.bytes > 0 && !call.hasList &&
         (op == Op::AllReduce || op == Op::AllGather || op == Op::ReduceScatter);
}

// Wraps a captured asynchronous call's Work, to record where in the graph it is waited for.
class CapturedWork final : public ForwardingWork {
 public:
  CapturedWork(WorkPtr inner, std::weak_ptr<GraphPlan> plan, size_t lastCall, c10::DeviceIndex on)
      : ForwardingWork(std::move(inner)),
        plan_(std::move(plan)),
        lastCall_(lastCall),
        device_(on) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const bool completed = inner_->wait(timeout);
    leaveRegistry();
    const auto stream = c10::cuda::getCurrentCUDAStream(device_);
    if (const auto plan = plan_.lock(); plan && plan == GraphPlan::on(stream)) {
      plan->noteAwaited(lastCall_, stream);
    }
    return completed;
  }
  void blockCurrentStream() override {
    inner_->blockCurrentStream();
    leaveRegistry();
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return inner_->getFuture();
  }

 private:
  const std::weak_ptr<GraphPlan> plan_;
  const size_t lastCall_;
  const c10::DeviceIndex device_;
};

} // namespace

CapturePoint::CapturePoint(const c10::cuda::CUDAStream& stream) {
  const c10::cuda::CUDAGuard guard(stream.device_index());
  if (cudaEvent_t event = nullptr;
      succeeded(cudaEventCreateWithFlags(&event, cudaEventDisableTiming))) {
    event_.reset(event, [](cudaEvent_t unused) { succeeded(cudaEventDestroy(unused)); });
    event_ = succeeded(cudaEventRecord(event, stream.stream())) ? event_ : nullptr;
  }
}

bool CapturePoint::precede(const c10::cuda::CUDAStream& stream) const {
  const c10::cuda::CUDAGuard guard(stream.device_index());
  return event_ && succeeded(cudaStreamWaitEvent(stream.stream(), event_.get()));
}

void GraphPlan::prepare() {
  const GilReleased released;
  Captures& all = captures();
  const std::lock_guard lock(all.mutex);
  if (std::exchange(all.prepared, true)) {
    return;
  }
  const RelaxedCapture relaxed;
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  all.writeValue = driver != nullptr
                       ? reinterpret_cast<WriteValue>(dlsym(driver, "cuStreamWriteValue32_v2"))
                       : nullptr;
  void* memory = nullptr;
  if (all.writeValue != nullptr && succeeded(cudaHostAlloc(
                                       &memory, kProgressWords * sizeof(uint32_t),
                                       cudaHostAllocMapped | cudaHostAllocPortable))) {
    auto* words = static_cast<uint32_t*>(memory);
    *words = 0;
    all.trial = {words, 1};
    all.freeWords.resize(kProgressWords - 1);
    std::iota(all.freeWords.begin(), all.freeWords.end(), words + 1);
    // The GPU may be stuck, so the wait has a limit. If the test graph ends later, graphs that are
    // captured from then on still get our nodes.
    if (launchTrial(all.writeValue, all.trial)) {
      pollUntil(kDeviceCatchUpTime, [&] { return all.trial.isPassed(); });
    }
  }
}

void GraphPlan::begin() {
  const auto stream = c10::cuda::getCurrentCUDAStream();
  auto plan = std::make_shared<GraphPlan>(stream);
  const uint64_t capture = captureOf(stream);
  const std::lock_guard lock(captures().mutex);
  // The swap frees an older plan only after we unlock, since its destructor takes the same lock.
  captures().open[capture].swap(plan);
}

std::shared_ptr<GraphPlan> GraphPlan::on(const c10::cuda::CUDAStream& stream) {
  const uint64_t capture = captureOf(stream);
  const std::lock_guard lock(captures().mutex);
  const auto found = captures().open.find(capture);
  return found != captures().open.end() ? found->second : nullptr;
}

std::shared_ptr<GraphPlan> GraphPlan::end() {
  const auto stream = c10::cuda::getCurrentCUDAStream();
  const auto plan = on(stream);
  if (!plan) {
    return nullptr;
  }
  plan->joinBranches();
  const std::lock_guard lock(captures().mutex);
  std::erase_if(captures().open, [&](const auto& each) { return each.second == plan; });
  return plan->recorder_ ? plan : nullptr;
}

// Setting `recorder_` makes end() keep the plan even if it lists no call. The plan then goes stale
// at disable(), which tells a later enable() that this graph's replays hold unseen calls.
void GraphPlan::noteUnseenCall(const std::shared_ptr<Recorder>& recorder) {
  std::unique_lock lock(captures().mutex);
  const auto open = captures().open;
  lock.unlock();
  for (const auto& [capture, plan] : open) {
    const std::lock_guard planLock(plan->mutex_);
    plan->recorder_ = recorder;
  }
}

void GraphPlan::abandonAll() {
  std::unique_lock lock(captures().mutex);
  const auto open = std::exchange(captures().open, {});
  lock.unlock();
  for (const auto& [capture, plan] : open) {
    plan->joinBranches();
    const std::lock_guard planLock(plan->mutex_);
    // Each branch has a word of memory to which the graph's replays write their progress.
    // Forgetting the branches keeps the destructor from handing those words to another graph.
    plan->branches_.clear();
  }
}

// CUDA refuses to end a capture unless its first stream waits for all nodes. The job has made it
// wait for torch's calls, but not for a write of ours that no call follows.
void GraphPlan::joinBranches() {
  const std::lock_guard lock(mutex_);
  for (auto& [id, branch] : branches_) {
    const auto side = std::exchange(branch.unjoined, std::nullopt);
    if (side && captureOf(*side) != 0 && captureOf(*side) == captureOf(origin_)) {
      CapturePoint(*side).precede(origin_);
    }
  }
  sequences_.clear();
}

GraphPlan::~GraphPlan() {
  const std::lock_guard lock(captures().mutex);
  for (const auto& [id, branch] : branches_) {
    if (branch.word != nullptr) {
      captures().freeWords.push_back(branch.word);
    }
  }
}

Milestone GraphPlan::addMilestone(const c10::cuda::CUDAStream& stream) {
  Branch& branch = branchOf(stream);
  if (branch.steps++ == 0) {
    branch.word = takeWord();
  }
  writeWord(stream, branch.word, branch.steps);
  const Milestone milestone{branch.word, branch.steps};
  for (const size_t call : std::exchange(branch.ended, {})) {
    calls_[call].milestones.ends.push_back(milestone);
  }
  return milestone;
}

// Makes `runsOn` wait for the caller's stream, as torch is about to do. Returns whether it does.
bool GraphPlan::fork(const c10::cuda::CUDAStream& stream, const c10::cuda::CUDAStream& runsOn) {
  if (runsOn.stream() == stream.stream()) {
    return true;
  }
  // Torch does not use a stream that belongs to another capture.
  const uint64_t capture = captureOf(runsOn);
  if ((capture != 0 && capture != captureOf(stream)) || !CapturePoint(stream).precede(runsOn)) {
    return false;
  }
  Branch& branch = branchOf(runsOn);
  branch.unjoined = runsOn;
  std::ranges::copy(std::exchange(branchOf(stream).ended, {}), std::back_inserter(branch.ended));
  return true;
}

// Makes the end of the group's previous collective visible by the time that its next one starts on
// the stream `next`. This is needed as only a group's oldest unfinished collective is diagnosed.
void GraphPlan::showLastEnd(Sequence& sequence, const c10::cuda::CUDAStream& next) {
  const auto last = std::exchange(sequence.last, std::nullopt);
  if (!last) {
    return;
  }
  // NCCL runs a group's collectives in order, so making `next` wait for the last delays nothing.
  if (last->stream.stream() == next.stream() || branchOf(next).lastAwaited == last->call ||
      (sequence.startsOn == next.stream() && last->end.precede(next))) {
    branchOf(next).ended.push_back(last->call);
  } else if (captureOf(last->stream) == captureOf(next)) {
    branchOf(last->stream).ended.push_back(last->call);
    branchOf(last->stream).unjoined = last->stream;
    addMilestone(last->stream);
  }
}

void GraphPlan::add(
    const std::shared_ptr<NcclLane>& lane,
    Invocation& call,
    const c10::cuda::CUDAStream& stream,
    std::optional<c10::cuda::CUDAStream> runsOn) {
  const std::lock_guard lock(mutex_);
  recorder_ = lane->recorder;
  Sequence& sequence = sequences_[lane.get()];
  const bool isForked = runsOn && fork(stream, *runsOn);
  const c10::cuda::CUDAStream startsOn = isForked ? *runsOn : stream;
  sequence.startsOn = isForked ? startsOn.stream() : nullptr;
  if (!isTransfer(call.request.signature.op)) {
    showLastEnd(sequence, startsOn);
  }
  // The calls of a coalescing block share the first one's start.
  const Milestone start = runsOn || sequence.unlaunched.empty()
                              ? addMilestone(startsOn)
                              : calls_[sequence.unlaunched.back()].milestones.start;
  sequence.unlaunched.push_back(calls_.size());
  calls_.push_back({lane, call.request, call.site, branchOf(stream).lastAwaited, {start, {}}});
}

WorkPtr GraphPlan::launched(
    const NcclLane& lane,
    WorkPtr work,
    const c10::cuda::CUDAStream& stream,
    const std::optional<c10::cuda::CUDAStream>& runsOn) {
  const std::lock_guard lock(mutex_);
  Sequence& sequence = sequences_[&lane];
  const auto calls = std::exchange(sequence.unlaunched, {});
  if (calls.empty() || !runsOn || captureOf(*runsOn) != captureOf(stream)) {
    return work;
  }
  Branch& branch = branchOf(*runsOn);
  branch.ended.insert(branch.ended.end(), calls.begin(), calls.end());
  if (sequence.startsOn == runsOn->stream() && needsAllMembers(calls_[calls.back()].request)) {
    sequence.last = OpenEnd{calls.back(), *runsOn, CapturePoint(*runsOn)};
  } else {
    addMilestone(*runsOn);
  }
  if (runsOn->stream() == stream.stream()) {
    branch.lastAwaited = calls.back();
    return work;
  }
  branch.unjoined = runsOn;
  return c10::make_intrusive<CapturedWork>(
      std::move(work), weak_from_this(), calls.back(), origin_.device_index());
}

void GraphPlan::noteAwaited(size_t call, const c10::cuda::CUDAStream& stream) {
  const std::lock_guard lock(mutex_);
  branchOf(stream).lastAwaited = call;
  branchOf(stream).ended.push_back(call);
}

bool GraphPlan::isStale() const {
  const auto recorder = recorder_ ? recorder_->lock() : nullptr;
  return !recorder || !recorder->active;
}

void GraphPlan::loseCount() const {
  for (const Planned& call : calls_) {
    if (const auto lane = call.lane.lock()) {
      lane->loseCount();
    }
  }
}

void GraphPlan::replay(const std::function<void()>& launch) const {
  const auto stream = c10::cuda::getCurrentCUDAStream(origin_.device_index());
  const auto kernel = std::make_shared<PendingKernel>();
  std::vector<size_t> watched;
  for (size_t at = 0; at < calls_.size(); ++at) {
    const Planned& call = calls_[at];
    auto lane = call.lane.lock();
    if (lane && lane->recorder->active && !lane->closed) {
      TORCH_CHECK(
          !lane->recorder->thread().isRescuing,
          "watchdog: the on_hang callback may not replay a graph with collectives in it, because "
          "the other ranks cannot answer. Save what this rank has.");
      lane->admit(call.request.signature, call.site);
      kernel->calls.push_back({std::move(lane), {}, &call.milestones});
      watched.push_back(at);
    }
  }
  if (watched.empty() || captureOf(stream) != 0) {
    launch();
    return;
  }
  Recorder& recorder = *kernel->calls.front().lane->recorder;
  ThreadRecord& thread = recorder.thread();
  thread.hasCalled.store(true, std::memory_order_relaxed);
  Record base{.thread = creditedThread(recorder, thread), .marks = kEntered | kAwaited | kReplayed};
  std::vector<Ticket> tickets(calls_.size());
  for (size_t at = 0; at < watched.size(); ++at) {
    const Planned& planned = calls_[watched[at]];
    PendingKernel::Call& call = kernel->calls[at];
    base.site = planned.site;
    base.behind = planned.behind ? tickets[*planned.behind] : lastCallOn(stream);
    call.batch = call.lane->beginReplayed(planned.request, base, stream.device_index());
    tickets[watched[at]] = call.batch.first;
  }
  setLastCallOn(stream, kernel->calls.back().batch.first);
  kernel->device = stream.device_index();
  kernel->queue = PendingKernel::queueOf(stream);
  kernel->graph = shared_from_this();
  // The counters still hold the last replay's values. If they cannot be reset, we do not read them.
  const auto reset = [&](const auto& each) { return writeWord(stream, each.second.word, 0); };
  if (!std::ranges::all_of(branches_, reset)) {
    for (PendingKernel::Call& call : kernel->calls) {
      call.milestones = nullptr;
    }
  }
  kernel->start = kernel->ownStart.record(stream);
  kernel->calls.front().lane->poller->add(kernel);
  const auto afterLaunch =
      c10::make_scope_exit([&] { kernel->afterLaunch(kernel->ownEnd.record(stream)); });
  launch();
}

} // namespace watchdog
