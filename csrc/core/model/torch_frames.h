#pragma once

#include <string_view>

namespace watchdog {

// A function of torch's that a worker's stack is searched for. watchdog/_torch_private.py checks
// it.
constexpr std::string_view kWorkerLoopFunction = "_worker_loop";

} // namespace watchdog
