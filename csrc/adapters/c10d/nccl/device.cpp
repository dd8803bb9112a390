#include "adapters/c10d/nccl/device.h"

#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/record/ring.h"

namespace watchdog {
namespace {

struct EventPool {
  std::mutex mutex;
  std::map<c10::DeviceIndex, std::vector<cudaEvent_t>> free;
  // These events are never recorded, and only queried to find a fault of the GPU.
  std::map<c10::DeviceIndex, cudaEvent_t> probes;
};

EventPool& eventPool() {
  static auto* const pool = new EventPool;
  return *pool;
}

// Holds the last call that a stream waits for, in a hash table without chaining. When two streams
// collide, the later one wins, and the diagnosis loses the order of two calls.
struct LastCall {
  std::atomic<uint64_t> stream{0};
  std::atomic<uint64_t> ticket{0};
};
std::array<LastCall, 256> lastCalls;

uint64_t keyOf(const c10::cuda::CUDAStream& stream) {
  return mix(mix(0, stream.device_index()), stream.id());
}

std::atomic<cudaError_t> gpuFault{cudaSuccess};

// Remembers the first error that means a fault of the GPU. The errors listed here concern only the
// query itself. Any other is one that CUDA repeats from an earlier kernel or from the hardware.
void noteQuery(cudaError_t result) {
  const bool isAboutCapture =
      result >= cudaErrorStreamCaptureUnsupported && result <= cudaErrorStreamCaptureWrongThread;
  if (!succeeded(result) && !isAboutCapture && result != cudaErrorNotReady &&
      result != cudaErrorInvalidValue && result != cudaErrorInvalidResourceHandle &&
      result != cudaErrorContextIsDestroyed && result != cudaErrorCudartUnloading &&
      result != cudaErrorMemoryAllocation && result != cudaErrorInitializationError) {
    cudaError_t none = cudaSuccess;
    gpuFault.compare_exchange_strong(none, result);
  }
}

bool hasContext(c10::DeviceIndex device) {
  try {
    return c10::cuda::hasPrimaryContext(device);
  } catch (const c10::Error&) {
    return true; // The driver refuses this question only for a context that has failed.
  }
}

// Querying a never-recorded event fails only on a failed GPU. `device` must be current.
cudaError_t queryProbe(c10::DeviceIndex device) {
  const RelaxedCapture relaxed;
  std::unique_lock lock(eventPool().mutex);
  cudaEvent_t probe = eventPool().probes[device];
  lock.unlock();
  if (probe == nullptr) {
    const cudaError_t result = cudaEventCreateWithFlags(&probe, cudaEventDisableTiming);
    if (result != cudaSuccess) {
      return result;
    }
    const std::lock_guard relocked(eventPool().mutex);
    eventPool().probes[device] = probe;
  }
  return cudaEventQuery(probe);
}

} // namespace

bool succeeded(cudaError_t result) {
  if (result != cudaSuccess) {
    cudaGetLastError();
  }
  return result == cudaSuccess;
}

PooledEvent::~PooledEvent() {
  if (event_ != nullptr) {
    const std::lock_guard lock(eventPool().mutex);
    eventPool().free[device_].push_back(event_);
  }
}

cudaEvent_t PooledEvent::record(const c10::cuda::CUDAStream& stream) {
  device_ = stream.device_index();
  {
    const std::lock_guard lock(eventPool().mutex);
    if (auto& free = eventPool().free[device_]; !free.empty()) {
      event_ = free.back();
      free.pop_back();
    }
  }
  const c10::cuda::CUDAGuard guard(device_);
  if (event_ == nullptr && !succeeded(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming))) {
    return event_ = nullptr;
  }
  return succeeded(cudaEventRecord(event_, stream.stream())) ? event_ : nullptr;
}

RelaxedCapture::RelaxedCapture() {
  succeeded(cudaThreadExchangeStreamCaptureMode(&mode_));
}

RelaxedCapture::~RelaxedCapture() {
  succeeded(cudaThreadExchangeStreamCaptureMode(&mode_));
}

bool hasHappened(cudaEvent_t event) {
  const cudaError_t result = event != nullptr ? cudaEventQuery(event) : cudaSuccess;
  noteQuery(result);
  return result != cudaErrorNotReady && !hasGpuFailed();
}

bool hasGpuFailed() {
  return gpuFault != cudaSuccess;
}

std::string describeGpuFault() {
  return cat("CUDA error: ", cudaGetErrorString(gpuFault));
}

void probeGpu(c10::DeviceIndex device) {
  // A query would create a CUDA context, which takes memory on a GPU that the job may never use.
  if (hasGpuFailed() || !hasContext(device)) {
    return;
  }
  // Torch's device guard would throw on a failed GPU.
  c10::DeviceIndex before = device;
  succeeded(c10::cuda::GetDevice(&before));
  const cudaError_t result = cudaSetDevice(device);
  noteQuery(result == cudaSuccess ? queryProbe(device) : result);
  if (before != device && hasContext(before)) {
    succeeded(cudaSetDevice(before));
  }
}

uint64_t captureOf(const c10::cuda::CUDAStream& stream) {
  if (stream.id() == 0) {
    return 0; // CUDA refuses to capture the default stream.
  }
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  const c10::cuda::CUDAGuard guard(stream.device_index());
  if (!succeeded(cudaStreamGetCaptureInfo(stream.stream(), &status, &id))) {
    return UINT64_MAX; // The stream counts as being captured, so that we add no work to it.
  }
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

std::string busIdOf(c10::DeviceIndex device) {
  std::array<char, 32> id{};
  return succeeded(cudaDeviceGetPCIBusId(id.data(), id.size(), device)) ? id.data() : "";
}

void noteDevice(Recorder& recorder, c10::DeviceIndex device) {
  if (recorder.processState().device == device) {
    return;
  }
  const std::string gpu = busIdOf(device);
  // The parts of a partitioned GPU differ only in their UUIDs. NCCL also lets ranks share a GPU if
  // they pass for different hosts, or if it is told to.
  cudaDeviceProp properties{};
  succeeded(cudaGetDeviceProperties(&properties, device));
  const std::string_view uuid(properties.uuid.bytes, sizeof(properties.uuid.bytes));
  const std::string host = c10::utils::get_env("NCCL_HOSTID").value_or("");
  const bool mayShare = gpu.empty() || c10::utils::get_env("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
  const uint64_t claim = mayShare ? 0 : mixText(mixText(mixText(0, gpu), uuid), host);
  recorder.update([&](auto& processState) {
    processState.gpu = gpu;
    processState.gpuClaim = claim;
    processState.device = static_cast<unsigned char>(device);
  });
}

Ticket lastCallOn(const c10::cuda::CUDAStream& stream) {
  const uint64_t key = keyOf(stream);
  const LastCall& last = lastCalls[key % lastCalls.size()];
  return {
      last.stream.load(std::memory_order_acquire) == key
          ? last.ticket.load(std::memory_order_relaxed)
          : 0};
}

void setLastCallOn(const c10::cuda::CUDAStream& stream, Ticket ticket) {
  const uint64_t key = keyOf(stream);
  LastCall& last = lastCalls[key % lastCalls.size()];
  last.ticket.store(ticket.bits, std::memory_order_relaxed);
  last.stream.store(key, std::memory_order_release);
}

void forgetLastCalls() {
  for (LastCall& last : lastCalls) {
    last.stream = 0;
  }
}

} // namespace watchdog
