#pragma once

#include <chrono>
#include <memory>

namespace gloo {

namespace transport {
class Device;
} // namespace transport

class Context {
 public:
  Context() = delete;
  // ProcessGroupGloo::setTimeout is inline and calls this. It is not virtual.
  void setTimeout(std::chrono::milliseconds timeout);
  std::shared_ptr<transport::Device>& getDevice();
};

} // namespace gloo
