// Stream capture, and the calls that it forbids. All of this needs the runtime's lock.
#pragma once

#include <thread>

#include "graphs.h"

namespace standin {

// A point in a capture, given as the number of launches before it on each stream.
using Frontier = std::map<const Stream*, size_t>;

struct Capture {
  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  std::shared_ptr<Stream> origin; // The origin is null once the capture has ended.
  cudaGraph_t graph = nullptr;
  bool invalidated = false;
  bool isConditionalBody = false;
  std::map<std::shared_ptr<Stream>, Frontier> members;

  void add(const Stream& stream, std::vector<Operation> operations);

  // Adds `stream` to the capture if need be, and orders its next launch after `frontier`.
  void join(const std::shared_ptr<Stream>& stream, const Frontier& frontier);

  // Invalidates the capture and fails the current call.
  [[noreturn]] void fail(cudaError_t code);
};

// Each of these fails the current call, and invalidates the captures that forbid it.

// The thread's capture mode decides whether it may allocate, free, query or synchronise.
void forbidUnsafeCall();
// No capture mode lets the host query or synchronise a stream that is being captured.
void forbidCapturing(const Stream& stream);
void forbidCapturingOnDevice(int device);

} // namespace standin
