#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "intercept/backend_lane.h"
#include "nccl/flight.h"

namespace watchdog {

// The calls in one CUDA graph. A replay passes no operator, so we record them again from here, and
// the graph itself writes how far it has got into a word of host memory.
class GraphPlan {
 public:
  // Around a capture on the current stream: `prepare` before it begins, `begin` once it has, and
  // `end` before it ends, which returns null for a graph without calls.
  static void prepare();
  static void begin();
  static std::shared_ptr<GraphPlan> end();

  void add(std::shared_ptr<NcclLane> lane, Invocation& call, const c10::cuda::CUDAStream& stream);
  void markEnd(const c10::cuda::CUDAStream& stream);
  void replay(const std::function<void()>& launch) const;

 private:
  struct Planned {
    std::weak_ptr<NcclLane> lane;
    Request request;
    SiteId site = 0;
    bool endIsMarked = false;
  };

  void write(const c10::cuda::CUDAStream& stream, uint32_t value) const;

  std::vector<Planned> calls_;
  c10::DeviceIndex device_ = 0;
  uint32_t* progress_ = nullptr; // null where the device cannot write one
};

// Makes a call that is being captured. It meets no peer until the graph is replayed.
WorkPtr runCaptured(
    uint64_t capture,
    std::shared_ptr<NcclLane> lane,
    Invocation& call,
    const c10::cuda::CUDAStream& stream);

} // namespace watchdog
