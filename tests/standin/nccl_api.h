// NCCL's declarations, and how its entry points report errors.
#pragma once

// nccl.h includes CUDA's 16-bit and 8-bit float headers without using them. They need nv/target,
// which torch's wheels lack, so their include guards are set to skip them.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
// NOLINTEND(bugprone-reserved-identifier)
#include <nccl.h>

#include <functional>
#include <string>

namespace standin {

struct NcclError {
  ncclResult_t code;
  std::string text;
};

// Runs `body`. What it throws becomes the result and the text of ncclGetLastError.
ncclResult_t ncclCall(const std::function<void()>& body);

void setLastNcclError(const std::string& text);

} // namespace standin
