// Copies and fills: besides collectives, the only work that changes device memory.
#include <cstring>
#include <string>

#include "allocations.h"
#include "capture.h"

using namespace standin;

cudaError_t cudaMemcpyAsync(
    void* target, const void* source, size_t size, cudaMemcpyKind /*kind*/, cudaStream_t handle) {
  return runtimeCall([&](Lock& lock) {
    if (size == 0) {
      return;
    }
    auto stream = findStream(handle);
    if (deviceCanReach(source) || stream->capture) {
      launch(lock, handle, [=] { std::memmove(target, source, size); });
    } else {
      // The caller may reuse a pageable source as soon as this returns.
      std::string staged(static_cast<const char*>(source), size);
      launch(lock, handle, [target, staged = std::move(staged)] {
        std::memcpy(target, staged.data(), staged.size());
      });
    }
    if (!deviceCanReach(target) && !stream->capture) {
      synchronize(lock, tailOf(stream));
    }
  });
}

cudaError_t cudaMemcpyPeerAsync(
    void* target,
    int /*targetDevice*/,
    const void* source,
    int /*sourceDevice*/,
    size_t size,
    cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  const cudaError_t result = cudaMemcpyAsync(target, source, size, kind, nullptr);
  return result == cudaSuccess ? cudaStreamSynchronize(nullptr) : result;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return runtimeCall(
      [&](Lock& lock) { launch(lock, stream, [=] { std::memset(target, value, size); }); });
}

cudaError_t cudaMemset(void* target, int value, size_t size) {
  return cudaMemsetAsync(target, value, size, nullptr);
}
