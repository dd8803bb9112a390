#include "nccl/graphs.h"

#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "base/hash.h"
#include "nccl/nccl_lane.h"

namespace watchdog {
namespace {

// The driver's cuStreamWriteValue32. We do not link the driver, so that we load without a GPU.
using WriteValue = int (*)(cudaStream_t stream, uint64_t address, uint32_t value, unsigned flags);

// Words are handed out in turn and never freed. Two graphs that share one only blur which of their
// calls is named: a replay's last call ends with an event.
constexpr size_t kProgressWords = 4096;

struct Captures {
  std::mutex mutex;
  std::map<uint64_t, std::shared_ptr<GraphPlan>> open;
  bool prepared = false;
  WriteValue writeValue = nullptr;
  uint32_t* words = nullptr;
  size_t wordsGiven = 0;
};

Captures& captures() {
  static auto* const instance = new Captures;
  return *instance;
}

// A write that the driver refused would spoil the user's capture, so we try one in our own.
bool canCaptureWrite(WriteValue writeValue, const uint32_t* word) {
  cudaStream_t stream = nullptr;
  if (!succeeded(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking))) {
    return false;
  }
  cudaGraph_t graph = nullptr;
  bool works = succeeded(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  if (works) {
    works = writeValue(stream, reinterpret_cast<uintptr_t>(word), 0, 0) == 0;
    works = succeeded(cudaStreamEndCapture(stream, &graph)) && works;
  }
  succeeded(graph != nullptr ? cudaGraphDestroy(graph) : cudaSuccess);
  succeeded(cudaStreamDestroy(stream));
  return works;
}

} // namespace

void GraphPlan::prepare() {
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
    std::fill_n(words, kProgressWords, 0);
    all.words = canCaptureWrite(all.writeValue, words) ? words : nullptr;
  }
}

void GraphPlan::begin() {
  const auto stream = c10::cuda::getCurrentCUDAStream();
  auto plan = std::make_shared<GraphPlan>();
  plan->device_ = stream.device_index();
  const uint64_t capture = captureOf(stream);
  Captures& all = captures();
  const std::lock_guard lock(all.mutex);
  plan->progress_ = all.words != nullptr ? &all.words[all.wordsGiven++ % kProgressWords] : nullptr;
  all.open[capture] = std::move(plan);
}

std::shared_ptr<GraphPlan> GraphPlan::end() {
  const auto stream = c10::cuda::getCurrentCUDAStream();
  const uint64_t capture = captureOf(stream);
  const std::lock_guard lock(captures().mutex);
  const auto open = captures().open.extract(capture);
  if (!open || open.mapped()->calls_.empty()) {
    return nullptr;
  }
  open.mapped()->write(stream, 0); // for the next replay
  return open.mapped();
}

void GraphPlan::write(const c10::cuda::CUDAStream& stream, uint32_t value) const {
  if (progress_ != nullptr) {
    captures().writeValue(stream.stream(), reinterpret_cast<uintptr_t>(progress_), value, 0);
  }
}

// The word is 2n - 1 when the graph reaches its nth call, and 2n after one that it waits for.
void GraphPlan::add(
    std::shared_ptr<NcclLane> lane, Invocation& call, const c10::cuda::CUDAStream& stream) {
  calls_.push_back({std::move(lane), call.request, call.site});
  write(stream, (2 * calls_.size()) - 1);
}

void GraphPlan::markEnd(const c10::cuda::CUDAStream& stream) {
  calls_.back().endIsMarked = true;
  write(stream, 2 * calls_.size());
}

void GraphPlan::replay(const std::function<void()>& launch) const {
  const auto stream = c10::cuda::getCurrentCUDAStream(device_);
  const auto flight = std::make_shared<Flight>();
  std::vector<const Planned*> planned;
  for (const Planned& call : calls_) {
    auto lane = call.lane.lock();
    if (lane && lane->recorder->active && !lane->closed) {
      lane->admit(call.request.signature, call.site, device_);
      const auto number = static_cast<uint32_t>(&call - calls_.data() + 1);
      const bool endsByWord = progress_ != nullptr && call.endIsMarked && number < calls_.size();
      flight->calls.push_back(
          {std::move(lane),
           {},
           progress_ != nullptr ? (2 * number) - 1 : 0,
           endsByWord ? 2 * number : UINT32_MAX});
      planned.push_back(&call);
    }
  }
  if (planned.empty() || captureOf(stream) != 0) {
    launch();
    return;
  }
  Recorder& recorder = *flight->calls.front().lane->recorder;
  Record base{
      .behind = lastCallOn(stream),
      .thread = creditedThread(recorder, recorder.thread()),
      .marks = kEntered | kAwaited | kReplayed};
  for (size_t at = 0; at < planned.size(); ++at) {
    base.site = planned[at]->site;
    flight->calls[at].batch = flight->calls[at].lane->beginReplayed(planned[at]->request, base);
    // After a call that the graph does not wait for, the next may well run beside it.
    base.behind = planned[at]->endIsMarked ? flight->calls[at].batch.first : base.behind;
  }
  setLastCallOn(stream, flight->calls.back().batch.first);
  flight->device = device_;
  flight->queue = mix(mix(2, device_), stream.id());
  flight->progress = progress_;
  flight->start = flight->ownStart.record(stream);
  flight->calls.front().lane->poller->add(flight);
  const auto land = c10::make_scope_exit([&] { flight->land(flight->ownEnd.record(stream)); });
  launch();
}

WorkPtr runCaptured(
    uint64_t capture,
    std::shared_ptr<NcclLane> lane,
    Invocation& call,
    const c10::cuda::CUDAStream& stream) {
  // In a coalescing block, nothing is launched before the block's end.
  const bool launches = !lane->isCoalescing();
  std::unique_lock lock(captures().mutex);
  const auto found = captures().open.find(capture);
  const auto plan = found != captures().open.end() ? found->second : nullptr;
  if (plan) {
    plan->add(std::move(lane), call, stream);
  }
  lock.unlock();
  WorkPtr work = call.proceed();
  if (plan && launches && !work && !call.request.async) {
    lock.lock();
    plan->markEnd(stream);
  }
  return work;
}

} // namespace watchdog
