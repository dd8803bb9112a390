#pragma once

namespace gloo::transport {

class Device;

// Defined, because the implicit destructors of SendWork and RecvWork must compile.
class UnboundBuffer {
 public:
  virtual ~UnboundBuffer() = 0;
};

} // namespace gloo::transport
