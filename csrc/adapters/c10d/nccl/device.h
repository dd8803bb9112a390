#pragma once

#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>

#include "core/record/recorder.h"

namespace watchdog {

// The CUDA calls that the watchdog makes. None of them throws or leaves an error behind for the
// job.

// An event from a pool. The pool never destroys one, because that can block.
class PooledEvent {
 public:
  PooledEvent() = default;
  ~PooledEvent();
  PooledEvent(const PooledEvent&) = delete;
  PooledEvent& operator=(const PooledEvent&) = delete;

  // Call it once. Null if CUDA refuses.
  cudaEvent_t record(const c10::cuda::CUDAStream& stream);

 private:
  cudaEvent_t event_ = nullptr;
  c10::DeviceIndex device_ = 0;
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

// Returns whether the call succeeded, and clears its error if not.
bool succeeded(cudaError_t result);

// Never true on a failed GPU. Otherwise it is also true for a null event and for one that CUDA
// refuses, since there is then nothing to wait for.
bool hasHappened(cudaEvent_t event);

// Whether a query has met an error that ruins CUDA for the whole process, such as an illegal
// address, a device assert or an ECC error. These two make no call on the GPU.
bool hasGpuFailed();
std::string describeGpuFault();
// Makes a query for the sake of hasGpuFailed(). It can block.
void probeGpu(c10::DeviceIndex device);

// 0 unless the stream is being captured.
uint64_t captureOf(const c10::cuda::CUDAStream& stream);

std::string busIdOf(c10::DeviceIndex device);
// This is the GPU of the rank's communicators.
void noteDevice(Recorder& recorder, c10::DeviceIndex device);

// The marks of a call that this stream has been made to wait for.
uint16_t awaitedBy(const c10::cuda::CUDAStream& stream);

// The last call that a stream was made to wait for.
Ticket lastCallOn(const c10::cuda::CUDAStream& stream);
void setLastCallOn(const c10::cuda::CUDAStream& stream, Ticket ticket);
// Tickets mean nothing to another recorder.
void forgetLastCalls();

} // namespace watchdog
