#include "allocations.h"

#include <sys/mman.h>

#include "capture.h"
#include "devices.h"

namespace standin {
namespace {

struct Allocation {
  size_t size = 0;
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  int device = cudaInvalidDeviceId;
};

using Allocations = std::map<uintptr_t, Allocation>;

Allocation allocationAround(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto& all = immortal<Allocations>();
  auto above = all.upper_bound(address);
  if (above == all.begin()) {
    return {};
  }
  const auto& [start, allocation] = *std::prev(above);
  return address < start + allocation.size ? allocation : Allocation{};
}

void track(void* pointer, size_t size, cudaMemoryType type) {
  immortal<Allocations>()[reinterpret_cast<uintptr_t>(pointer)] = {size, type, currentDevice()};
}

Allocation untrack(void* pointer, cudaMemoryType type) {
  auto& all = immortal<Allocations>();
  auto found = all.find(reinterpret_cast<uintptr_t>(pointer));
  require(found != all.end() && found->second.type == type, cudaErrorInvalidValue);
  return all.extract(found).mapped();
}

cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
  return runtimeCall([&](Lock&) {
    forbidUnsafeCall();
    *pointer = nullptr;
    if (size == 0) {
      return;
    }
    require(size <= kDeviceMemory, cudaErrorMemoryAllocation);
    // Pages of a mapping cost nothing until touched, and torch reserves far more than it uses.
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapped != MAP_FAILED, cudaErrorMemoryAllocation);
    track(mapped, size, type);
    *pointer = mapped;
  });
}

// As on a GPU, freeing waits for the device, so it blocks behind a stuck kernel.
cudaError_t deallocate(void* pointer, cudaMemoryType type) {
  return runtimeCall([&](Lock& lock) {
    if (pointer == nullptr) {
      return;
    }
    forbidUnsafeCall();
    const Allocation allocation = untrack(pointer, type);
    synchronizeDevice(lock, allocation.device);
    synchronizeDevice(lock, currentDevice());
    munmap(pointer, allocation.size);
  });
}

} // namespace

bool deviceCanReach(const void* address) {
  return allocationAround(address).type != cudaMemoryTypeUnregistered;
}

} // namespace standin

using namespace standin;

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return allocate(pointer, size, cudaMemoryTypeDevice);
}

cudaError_t cudaFree(void* pointer) {
  return deallocate(pointer, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  return allocate(pointer, size, cudaMemoryTypeHost);
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return allocate(pointer, size, cudaMemoryTypeHost);
}

cudaError_t cudaFreeHost(void* pointer) {
  return deallocate(pointer, cudaMemoryTypeHost);
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned /*flags*/) {
  return runtimeCall([&](Lock&) {
    forbidUnsafeCall();
    require(!deviceCanReach(pointer), cudaErrorHostMemoryAlreadyRegistered);
    track(pointer, size, cudaMemoryTypeHost);
  });
}

cudaError_t cudaHostUnregister(void* pointer) {
  return runtimeCall([&](Lock&) { untrack(pointer, cudaMemoryTypeHost); });
}

cudaError_t cudaHostGetDevicePointer(void** onDevice, void* onHost, unsigned /*flags*/) {
  return runtimeCall([&](Lock&) {
    require(allocationAround(onHost).type == cudaMemoryTypeHost, cudaErrorInvalidValue);
    *onDevice = onHost;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return runtimeCall([&](Lock&) {
    const Allocation allocation = allocationAround(pointer);
    void* address = const_cast<void*>(pointer);
    *attributes = {};
    attributes->type = allocation.type;
    attributes->device = allocation.device;
    attributes->devicePointer = deviceCanReach(pointer) ? address : nullptr;
    attributes->hostPointer = allocation.type == cudaMemoryTypeDevice ? nullptr : address;
  });
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return runtimeCall([&](Lock&) {
    *available = *total = kDeviceMemory;
    for (const auto& [start, allocation] : immortal<Allocations>()) {
      if (allocation.type == cudaMemoryTypeDevice && allocation.device == currentDevice()) {
        *available -= std::min(*available, allocation.size);
      }
    }
  });
}
