// The driver's virtual memory, in which NCCL keeps its buffers. Unlike cudaFree, releasing it does
// not wait for the device.
#pragma once

#include <cuda.h>

namespace standin::front {

CUresult memoryGranularity(size_t* granularity);
CUresult createMemory(
    CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties);
CUresult reserveAddresses(void** address, size_t size);
CUresult freeAddresses(void* address, size_t size);
CUresult mapMemory(
    CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle);
CUresult unmapMemory(CUdeviceptr address);
CUresult memoryAt(CUmemGenericAllocationHandle* handle, CUdeviceptr address);
CUresult memoryRange(CUdeviceptr* start, size_t* size, CUdeviceptr address);
CUresult memoryProperties(CUmemAllocationProp* properties, CUmemGenericAllocationHandle handle);

} // namespace standin::front
