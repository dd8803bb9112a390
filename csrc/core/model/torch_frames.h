#pragma once

#include <string_view>

namespace watchdog {

// Functions of torch's that a stack is searched for. watchdog/_torch_private.py checks for them.
constexpr std::string_view kRunBackwardFunction = "_engine_run_backward";
constexpr std::string_view kWorkerLoopFunction = "_worker_loop";

} // namespace watchdog
