// Eight identical devices, and the queries that describe them.
#pragma once

#include <cstddef>

namespace standin {

constexpr int kDeviceCount = 8;
constexpr int kFirstPciBus = 0x10;
constexpr size_t kDeviceMemory = size_t{16} << 30;

// The calling thread's device, 0 until it calls cudaSetDevice.
int currentDevice();

} // namespace standin
