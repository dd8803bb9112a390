#pragma once

#include <cstdint>
#include <functional>

#include "core/record/ticket.h"

namespace watchdog {

// One of torch's CUDA streams, as torch.cuda.Stream names it.
struct DeviceStream {
  int64_t id = 0;
  int device = 0;
};

// What declared calls need of CUDA, which only an adapter that is built against it can give.
class StreamEvents {
 public:
  // Says whether the stream has got past the point at which it was recorded. It may block.
  using Event = std::function<bool()>;

  virtual bool isCapturing(DeviceStream stream) = 0;
  // The latest call, of any lane, that the stream was made to wait for.
  virtual Ticket lastCall(DeviceStream stream) = 0;
  virtual Event recordEnd(DeviceStream stream, Ticket call) = 0;

 protected:
  ~StreamEvents() = default;
};

// Null until an adapter has set it, for good.
StreamEvents* streamEvents();
void setStreamEvents(StreamEvents& events);

} // namespace watchdog
