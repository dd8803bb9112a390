#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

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

// Holds the points in a graph that show a captured call's progress. The call has ended once the GPU
// has passed any one of `ends`.
struct Milestones {
  bool hasEnded() const {
    return std::ranges::any_of(ends, &Milestone::isPassed);
  }

  Milestone start;
  std::vector<Milestone> ends;
};

// Holds calls that the GPU runs as one: a single call, a coalesced block, or the replay of a graph.
// The launching thread fills it in, and the poller then marks the calls' progress.
struct PendingKernel {
  struct Call {
    std::shared_ptr<NcclLane> lane;
    Batch batch;
    const Milestones* milestones = nullptr; // Only the calls of a replayed graph have these.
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
  bool isAsync = false;
  // This event is our own, on the caller's stream. It is null where torch's start event will do.
  cudaEvent_t start = nullptr;
  // The poller may read `end` and `borrowed` only once `launched` is set, after the launch returns.
  cudaEvent_t end = nullptr;
  TorchEvents borrowed;
  std::atomic<bool> launched{false};

  // These keep our CUDA events and the graph's counters alive.
  PooledEvent ownStart;
  PooledEvent ownEnd;
  std::shared_ptr<const void> graph;

  // Only the poller uses the members below.
  Micros startedAt = 0;
  bool isSeenLaunched = false;
  bool hasArrived = false;
};

} // namespace watchdog
