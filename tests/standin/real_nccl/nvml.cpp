// NVML, which NCCL and torch open by name: the stand-in's devices, with no link between them.
// A device's handle is its index plus one.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "../devices.h"

namespace standin::front {
namespace {

constexpr int kNvmlSuccess = 0;
constexpr int kNvmlNotSupported = 3;
constexpr int kPeerAccessNotSupported = 5;

} // namespace
} // namespace standin::front

using namespace standin;
using namespace standin::front;

#define STANDIN_NVML_ANSWERS(name, result) \
  int name() {                             \
    return (result);                       \
  }

extern "C" {

STANDIN_NVML_ANSWERS(nvmlInit, kNvmlSuccess)
STANDIN_NVML_ANSWERS(nvmlInit_v2, kNvmlSuccess)
STANDIN_NVML_ANSWERS(nvmlShutdown, kNvmlSuccess)

STANDIN_NVML_ANSWERS(nvmlDeviceGetCurrPcieLinkGeneration, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetCurrPcieLinkWidth, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetFieldValues, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetGpuFabricInfoV, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetNvLinkCapability, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetNvLinkRemotePciInfo, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetNvLinkState, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetPciInfoExt, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetPciInfo_v3, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetPcieLinkMaxSpeed, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlDeviceGetPlatformInfo, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlSystemGetConfComputeSettings, kNvmlNotSupported)
STANDIN_NVML_ANSWERS(nvmlSystemGetConfComputeState, kNvmlNotSupported)

const char* nvmlErrorString() {
  return "the GPU stand-in does not model this call";
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = kDeviceCount;
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByIndex(unsigned index, uintptr_t* device) {
  *device = index + 1;
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByPciBusId(const char* id, uintptr_t* device) {
  const auto bus = std::strtol(std::strchr(id, ':') + 1, nullptr, 16);
  return nvmlDeviceGetHandleByIndex(static_cast<unsigned>(bus - kFirstPciBus), device);
}

int nvmlDeviceGetIndex(uintptr_t device, unsigned* index) {
  *index = device - 1;
  return kNvmlSuccess;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t /*device*/, int* major, int* minor) {
  cudaDeviceGetAttribute(major, cudaDevAttrComputeCapabilityMajor, 0);
  cudaDeviceGetAttribute(minor, cudaDevAttrComputeCapabilityMinor, 0);
  return kNvmlSuccess;
}

int nvmlDeviceGetP2PStatus(uintptr_t /*one*/, uintptr_t /*other*/, int /*kind*/, int* status) {
  *status = kPeerAccessNotSupported;
  return kNvmlSuccess;
}

} // extern "C"
