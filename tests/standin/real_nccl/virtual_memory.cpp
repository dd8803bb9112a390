#include "virtual_memory.h"

#include <sys/mman.h>

#include <optional>

#include "../runtime.h"

namespace standin::front {
namespace {

struct Mapping {
  CUdeviceptr start = 0;
  size_t size = 0;
  CUmemGenericAllocationHandle handle = 0;
};

struct Mappings {
  std::mutex mutex;
  std::map<CUdeviceptr, Mapping> byStart;
};

std::optional<Mapping> mappingAround(CUdeviceptr address) {
  auto& [mutex, byStart] = immortal<Mappings>();
  const std::lock_guard lock(mutex);
  const auto above = byStart.upper_bound(address);
  if (above == byStart.begin()) {
    return std::nullopt;
  }
  const Mapping& below = std::prev(above)->second;
  return address < below.start + below.size ? std::optional(below) : std::nullopt;
}

} // namespace

CUresult memoryGranularity(size_t* granularity) {
  *granularity = size_t{2} << 20U;
  return CUDA_SUCCESS;
}

// No memory is mapped twice, so the addresses hold the pages, and a handle is only its location.
CUresult createMemory(
    CUmemGenericAllocationHandle* handle, size_t /*size*/, const CUmemAllocationProp* properties) {
  *handle = (uint64_t{properties->location.type} << 32U) | properties->location.id;
  return CUDA_SUCCESS;
}

CUresult memoryProperties(CUmemAllocationProp* properties, CUmemGenericAllocationHandle handle) {
  *properties = {};
  properties->type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties->location.type = static_cast<CUmemLocationType>(handle >> 32U);
  properties->location.id = static_cast<int>(handle);
  return CUDA_SUCCESS;
}

CUresult reserveAddresses(void** address, size_t size) {
  *address = mmap(
      nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *address != MAP_FAILED ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult freeAddresses(void* address, size_t size) {
  return munmap(address, size) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult mapMemory(
    CUdeviceptr address, size_t size, size_t /*offset*/, CUmemGenericAllocationHandle handle) {
  auto& [mutex, byStart] = immortal<Mappings>();
  const std::lock_guard lock(mutex);
  byStart[address] = {address, size, handle};
  return CUDA_SUCCESS;
}

CUresult unmapMemory(CUdeviceptr address) {
  auto& [mutex, byStart] = immortal<Mappings>();
  const std::lock_guard lock(mutex);
  return byStart.erase(address) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult memoryAt(CUmemGenericAllocationHandle* handle, CUdeviceptr address) {
  const auto mapping = mappingAround(address);
  *handle = mapping.value_or(Mapping{}).handle;
  return mapping ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult memoryRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  const auto mapping = mappingAround(address);
  if (mapping && start != nullptr) {
    *start = mapping->start;
  }
  if (mapping && size != nullptr) {
    *size = mapping->size;
  }
  return mapping ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

} // namespace standin::front
