// Torch's version brings in all of autograd and RPC. The backends include it only through
// logger.hpp, which needs no more than these names.
#pragma once

#include <cstdint>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>

namespace c10d {

class Reducer {
 public:
  bool ddp_graph_static();
  long num_iterations_;
};

class Timer {
 public:
  enum class Event : uint8_t;
};

} // namespace c10d
