// Stream capture, and the calls that it forbids. All of this needs the runtime's lock.
#pragma once

#include <thread>

#include "graphs.h"

namespace standin {

// For each stream of a capture, how many of its launches come before some point.
using Frontier = std::map<const Stream*, size_t>;

struct Capture {
  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  std::shared_ptr<Stream> origin; // null once the capture has ended
  cudaGraph_t graph = nullptr;
  bool invalidated = false;
  std::map<std::shared_ptr<Stream>, Frontier> members;

  void add(const Stream& stream, std::vector<Operation> operations);

  // Makes `stream` a member, if it is not one, whose next launch comes after `frontier`.
  void join(const std::shared_ptr<Stream>& stream, const Frontier& frontier);

  // Invalidates the capture and fails the current call.
  [[noreturn]] void fail(cudaError_t code);
};

// Each of these fails the current call, and invalidates the captures that forbid it.

// For allocating, freeing, querying and synchronising: decided by the thread's capture mode.
void forbidUnsafeCall();
// For the host looking at a captured stream, which no mode allows.
void forbidCapturing(const Stream& stream);
void forbidCapturingOnDevice(int device);

} // namespace standin
