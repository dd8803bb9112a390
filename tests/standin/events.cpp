// An event is a place in a stream, or in a capture.
#include <chrono>

#include "capture.h"
#include "devices.h"
#include "faults.h"

namespace standin {
namespace {

using Timestamp = std::chrono::steady_clock::time_point;

struct Event {
  int device = 0;
  bool timed = false;

  // The latest record left either a marker and its time, or a capture and a place in it.
  Marker marker;
  std::shared_ptr<Timestamp> time;
  std::shared_ptr<Capture> capture;
  Frontier frontier;
};

Handles<cudaEvent_t, Event>& eventHandles() {
  return immortal<Handles<cudaEvent_t, Event>>();
}

Marker markerForHost(cudaEvent_t handle) {
  auto event = eventHandles().at(handle);
  if (event->capture) {
    event->capture->fail(cudaErrorCapturedEvent);
  }
  forbidUnsafeCall();
  return event->marker;
}

void recordOutsideCapture(Lock& lock, Event& event, const std::shared_ptr<Stream>& stream) {
  Operation stamp;
  auto time = event.timed ? std::make_shared<Timestamp>() : nullptr;
  if (time) {
    stamp.run = [time] { *time = std::chrono::steady_clock::now(); };
  }
  launch(lock, stream, {std::move(stamp)});
  event.marker = tailOf(stream);
  event.time = std::move(time);
  event.capture = nullptr;
}

void waitForCapturedEvent(const std::shared_ptr<Stream>& stream, const Event& event) {
  require(event.capture->origin != nullptr, cudaErrorCapturedEvent);
  if (stream->kind == Stream::Kind::Legacy) {
    event.capture->fail(cudaErrorStreamCaptureImplicit);
  }
  if (stream->capture && stream->capture != event.capture) {
    stream->capture->fail(cudaErrorStreamCaptureMerge);
  }
  event.capture->join(stream, event.frontier);
}

} // namespace
} // namespace standin

using namespace standin;

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return runtimeCall([&](Lock&) {
    auto event = std::make_shared<Event>();
    event->device = currentDevice();
    event->timed = (flags & cudaEventDisableTiming) == 0;
    *handle = eventHandles().add(std::move(event));
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) {
  return cudaEventCreateWithFlags(handle, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return runtimeCall([&](Lock&) { eventHandles().remove(handle); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t onto, unsigned flags) {
  count(Counted::EventRecord);
  return runtimeCall([&](Lock& lock) {
    auto event = eventHandles().at(handle);
    auto stream = findStream(onto);
    require(event->device == stream->device, cudaErrorInvalidResourceHandle);
    if (!stream->capture) {
      recordOutsideCapture(lock, *event, stream);
      return;
    }
    require(flags == cudaEventRecordDefault, cudaErrorNotSupported);
    require(!stream->capture->invalidated, cudaErrorStreamCaptureInvalidated);
    event->capture = stream->capture;
    event->frontier = stream->capture->members.at(stream);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t onto) {
  return cudaEventRecordWithFlags(handle, onto, cudaEventRecordDefault);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return runtimeCall([&](Lock& lock) {
    if (faults().queryBlocks) {
      waitOnHost(lock, [] { return !anyThreadSynchronizes(); });
    }
    require(markerForHost(handle).reached(), cudaErrorNotReady);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return runtimeCall([&](Lock& lock) { synchronize(lock, markerForHost(handle)); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtimeCall([&](Lock&) {
    require(markerForHost(start).reached() && markerForHost(end).reached(), cudaErrorNotReady);
    auto from = eventHandles().at(start)->time;
    auto to = eventHandles().at(end)->time;
    require(from && to, cudaErrorInvalidResourceHandle);
    *milliseconds = std::chrono::duration<float, std::milli>(*to - *from).count();
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t waiter, cudaEvent_t handle, unsigned flags) {
  return runtimeCall([&](Lock& lock) {
    auto event = eventHandles().at(handle);
    auto stream = findStream(waiter);
    if (event->capture) {
      waitForCapturedEvent(stream, *event);
    } else if (!stream->capture) {
      launch(lock, stream, {Operation{.after = {event->marker}}});
    } else if (event->marker.stream) {
      require(flags == cudaEventWaitDefault, cudaErrorNotSupported);
      stream->capture->fail(cudaErrorStreamCaptureIsolation);
    }
  });
}
