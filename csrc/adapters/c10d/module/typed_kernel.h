#pragma once

// The same kernel for the commonest operators, with their C++ signatures. For a boxed one alone,
// the dispatcher wraps every argument and result, which costs more than all that we do.

#include <ATen/core/dispatch/Dispatcher.h>

#include "adapters/c10d/common/backend_lane.h"

namespace watchdog {

constexpr c10::DispatchKey kKernelKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kAfterUs(c10::DispatchKeySet::FULL_AFTER, kKernelKey);

// What a kernel knows of its operator. For all threads; it keeps no state of a call.
struct KernelOfOperator : c10::OperatorKernel {
  KernelOfOperator(const c10::OperatorHandle& itsOperator, const OpLayout& itsLayout)
      : op(itsOperator), layout(itsLayout) {}

  // Null for a call that passes through, such as one with meta tensors.
  template <typename Value>
  BackendLane* prepare(const Value* arguments, c10::DispatchKeySet keys, Request& request) const;

  const c10::OperatorHandle op;
  const OpLayout layout;
};

// The function that the dispatcher may call with a KernelOfOperator, or null if this operator's
// signature is none that we know.
void* typedKernelFor(const c10::OperatorHandle& op);

} // namespace watchdog
