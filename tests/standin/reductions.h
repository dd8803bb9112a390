// NCCL's data types and reduction operators.
#pragma once

#include <span>
#include <vector>

#include "nccl_api.h"

namespace standin {

size_t byteSize(size_t count, ncclDataType_t type);

// Fills `output` from each rank's input, starting at the same byte offset in all of them.
using Reduction = std::function<void(
    std::span<char> output, const std::vector<std::string>& inputs, size_t offset)>;

// Throws NcclError for a type or operator that is not modelled.
Reduction reductionFor(ncclDataType_t type, ncclRedOp_t op);

} // namespace standin
