#pragma once

#include <chrono>

namespace gloo {

class Context {
 public:
  Context() = delete;
  // ProcessGroupGloo::setTimeout is inline and calls this. It is not virtual.
  void setTimeout(std::chrono::milliseconds timeout);
};

} // namespace gloo
