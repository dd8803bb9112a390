#pragma once

#include <ATen/core/boxing/KernelFunction.h>

#include <utility>
#include <vector>

namespace watchdog {

// Our kernels for the operators through which data leaves a GPU, each with its operator's name.
// They show that a thread waits for the GPU, and keep the quarantine.
std::vector<std::pair<const char*, c10::KernelFunction>> readKernels();

} // namespace watchdog
