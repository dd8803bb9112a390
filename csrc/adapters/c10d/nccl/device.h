#pragma once

#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <string>

#include "adapters/portable/stream_events.h"
#include "core/record/recorder.h"

namespace watchdog {

// These are the watchdog's CUDA calls. None of them throws or leaves an error behind for the job.

// Owns a CUDA event from a pool. The pool never destroys one, because that can block.
class PooledEvent {
 public:
  PooledEvent() = default;
  ~PooledEvent();
  PooledEvent(const PooledEvent&) = delete;
  PooledEvent& operator=(const PooledEvent&) = delete;

  // Records the event, at most once in this object's life. Returns null if CUDA refuses.
  cudaEvent_t record(const c10::cuda::CUDAStream& stream);

 private:
  cudaEvent_t event_ = nullptr;
  c10::DeviceIndex device_ = 0;
};

// Holds the events that torch has recorded around a call, but none of its tensors. Torch records an
// event again once it is back in its pool, so one may be queried only while its owner is held.
struct TorchEvents {
  cudaEvent_t start = nullptr;
  cudaEvent_t end = nullptr;
  std::shared_ptr<const void> owner;
  // `lender` is set in place of `owner` if torch itself keeps the events until the call has ended.
  // If the call ends before our next poll, its events then return to torch's pool without delay.
  std::weak_ptr<const void> lender;
  bool isLent = false;
};

// While one lives, this thread's CUDA calls cannot break another thread's graph capture. Like most
// CUDA calls, it takes memory on the current device, so that must be one that the job uses.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

bool succeeded(cudaError_t result);

// Returns whether the stream has passed the event, which it never has on a failed GPU. A null event
// and one that CUDA refuses count as passed, since there is nothing to wait for.
bool hasHappened(cudaEvent_t event);

// Returns whether a query has met an error that ruins CUDA for the whole process, such as an
// illegal address, a device assert or an ECC error. Neither function below queries the GPU.
bool hasGpuFailed();
std::string describeGpuFault();
// Queries the GPU so that hasGpuFailed() learns of a fault. The query can block.
void probeGpu(c10::DeviceIndex device);

// Returns the id of the graph capture that the stream is in, or 0 if it is in none.
uint64_t captureOf(const c10::cuda::CUDAStream& stream);

std::string busIdOf(c10::DeviceIndex device);
// Records which GPU this rank's communicators use, so that two ranks on one GPU are found.
void noteDevice(Recorder& recorder, c10::DeviceIndex device);

// Returns the last call, of any group, that this CUDA stream was made to wait for.
Ticket lastCallOn(const c10::cuda::CUDAStream& stream);
void setLastCallOn(const c10::cuda::CUDAStream& stream, Ticket ticket);
// Forgets which call each stream waits for. Call it after a new enable(), which voids old Tickets.
void forgetLastCalls();

// Returns an object that records CUDA events for us, to learn when a non-torch library's call ends.
StreamEvents& torchStreamEvents();

} // namespace watchdog
