// What every entry point of the CUDA runtime shares: one lock, handles and error reporting.
#pragma once

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

namespace standin {

// One lock guards all streams, events, graphs and allocations. Every wait releases it.
using Lock = std::unique_lock<std::mutex>;
Lock lockRuntime();

// This condition is notified whenever something that a thread may wait for has changed.
std::condition_variable& progress();

struct CudaError {
  cudaError_t code;
};

inline void require(bool condition, cudaError_t otherwise) {
  if (!condition) {
    throw CudaError{otherwise};
  }
}

// Returns the error that standinFailDevice has set, which every call returns from then on.
cudaError_t deviceFault();

// Waits until `isOver` holds, or throws the device's fault.
void waitOnHost(Lock& lock, const std::function<bool()>& isOver);

// Runs `body` under the lock. A CudaError becomes the result and the thread's last error.
cudaError_t runtimeCall(const std::function<void(Lock&)>& body);

// Each thread counts its calls of these kinds, which tests read through standinCount.
enum class Counted : uint8_t { EventRecord, CaptureQuery, MemoryOperation, Kinds };
void count(Counted kind);

// Starts a detached thread that takes none of the application's signals.
void startThread(const char* name, std::function<void()> body);

// The object is never destroyed, because stream workers and the job's threads outlive exit().
template <typename T>
T& immortal() {
  static auto* const instance = new T();
  return *instance;
}

// Handles are numbers that are never reused, so a stale one is an error rather than a crash.
template <typename Handle, typename Object>
class Handles {
 public:
  Handle add(std::shared_ptr<Object> object) {
    next_ += kStep;
    auto handle = reinterpret_cast<Handle>(next_); // NOLINT(performance-no-int-to-ptr)
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  std::shared_ptr<Object> find(Handle handle) const {
    auto found = objects_.find(handle);
    return found == objects_.end() ? nullptr : found->second;
  }

  std::shared_ptr<Object> at(Handle handle) const {
    auto object = find(handle);
    require(object != nullptr, cudaErrorInvalidResourceHandle);
    return object;
  }

  void remove(Handle handle) {
    require(objects_.erase(handle) == 1, cudaErrorInvalidResourceHandle);
  }

 private:
  // Torch keeps a tag in the low bits of a stream id, so handles must look like aligned pointers.
  static constexpr uintptr_t kStep = 256;

  uintptr_t next_ = 0;
  std::map<Handle, std::shared_ptr<Object>> objects_;
};

} // namespace standin
