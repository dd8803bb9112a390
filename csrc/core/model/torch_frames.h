#pragma once

#include <string_view>

namespace watchdog {

// A function of torch's that a worker's stack is searched for. watchdog/_torch_private.py checks
// it.
constexpr std::string_view kWorkerLoopFunction = "_worker_loop";

// The file of activation checkpointing, and its functions that run a forward pass again.
constexpr std::string_view kCheckpointFile = "/torch/utils/checkpoint.py";
constexpr std::string_view kRecomputeFunction = "recompute_fn";
constexpr std::string_view kReentrantRecomputeFunction = "backward";

} // namespace watchdog
