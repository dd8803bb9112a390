#pragma once

#include <c10/util/SmallVector.h>

#include <atomic>
#include <memory>

#include "adapters/c10d/nccl/device.h"
#include "core/base/hash.h"
#include "core/base/time.h"
#include "core/model/call.h"

namespace watchdog {

class NcclLane;

// Marks a point in a CUDA graph. On passing it, the GPU writes `value` to a host-memory counter.
struct Milestone {
  bool isPassed() const {
    return word != nullptr && *word >= value;
  }

  const volatile uint32_t* word = nullptr;
  uint32_t value = 0;
};

// Holds calls that the GPU runs as one: a single call, a coalesced block, or the replay of a graph.
// The launching thread fills it in, and the poller then marks the calls' progress.
struct PendingKernel {
  struct Call {
    std::shared_ptr<NcclLane> lane;
    Batch batch;
    Milestone start; // Only the calls of a replayed graph have these two.
    Milestone end;
  };

  static uint64_t queueOf(const c10::cuda::CUDAStream& stream) {
    return mix(mix(2, stream.device_index()), stream.id());
  }
  // Identifies one of the private streams on which torch runs a group's asynchronous calls.
  static uint64_t queueOf(uint16_t lane, Rank peer) {
    return mix(mix(1, lane), peer);
  }

  // Sets the CUDA event that marks the kernel's end. Null means that there is nothing to wait for.
  void afterLaunch(cudaEvent_t event) {
    end = event;
    launched.store(true, std::memory_order_release);
  }

  c10::SmallVector<Call, 1> calls;
  c10::DeviceIndex device = 0;
  uint64_t queue = 0; // Kernels of one queue run in order.
  Millis torchTimeout = kNever;
  cudaEvent_t start = nullptr;
  cudaEvent_t end = nullptr;
  // The host may block in a launch, so `end` is valid only once this is set.
  std::atomic<bool> launched{false};

  // These keep the CUDA events and the graph's counters alive. Holding the Work would pin tensors.
  PooledEvent ownStart;
  PooledEvent ownEnd;
  std::shared_ptr<void> torchEnd;
  std::shared_ptr<const void> graph;

  Micros startedAt = 0; // Only the poller's thread uses these two.
  bool hasArrived = false;
};

} // namespace watchdog
