// The few driver calls that torch and the watchdog make. Both look them up by name.
#include <cuda.h>

#include <atomic>
#include <string_view>

#include "allocations.h"
#include "streams.h"

using namespace standin;

CUresult cuDevicePrimaryCtxGetState(CUdevice /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static char onlyContext;
  *context = reinterpret_cast<CUcontext>(&onlyContext);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NOT_SUPPORTED ? "the GPU stand-in does not model this call"
                                            : "driver error in the GPU stand-in";
  return CUDA_SUCCESS;
}

// cuda.h renames this to cuStreamWriteValue32_v2.
CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  auto* word = reinterpret_cast<cuuint32_t*>(address); // NOLINT(performance-no-int-to-ptr)
  try {
    Lock lock = lockRuntime();
    require(deviceCanReach(word) && address % sizeof(*word) == 0, cudaErrorInvalidValue);
    count(Counted::MemoryOperation);
    const auto write = [=] { std::atomic_ref(*word).store(value, std::memory_order_release); };
    launch(lock, findStream(stream), {Operation{.run = write, .isMemoryOperation = true}});
    return CUDA_SUCCESS;
  } catch (const CudaError& error) {
    // The two APIs number these errors alike, but a driver call leaves cudaGetLastError alone.
    return static_cast<CUresult>(error.code);
  }
}

namespace standin {
namespace {

CUresult unmodelledDriverCall() {
  return CUDA_ERROR_NOT_SUPPORTED;
}

// Torch resolves its whole table at once and insists on every entry, used or not.
void* driverEntryPoint(std::string_view name) {
  if (name == "cuDevicePrimaryCtxGetState") {
    return reinterpret_cast<void*>(&cuDevicePrimaryCtxGetState);
  }
  if (name == "cuCtxGetCurrent") {
    return reinterpret_cast<void*>(&cuCtxGetCurrent);
  }
  if (name == "cuGetErrorString") {
    return reinterpret_cast<void*>(&cuGetErrorString);
  }
  if (name == "cuStreamWriteValue32") {
    return reinterpret_cast<void*>(&cuStreamWriteValue32);
  }
  return reinterpret_cast<void*>(&unmodelledDriverCall);
}

} // namespace
} // namespace standin

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name,
    void** function,
    unsigned /*version*/,
    unsigned long long /*flags*/,
    cudaDriverEntryPointQueryResult* status) {
  *function = driverEntryPoint(name);
  if (status != nullptr) {
    *status = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}
