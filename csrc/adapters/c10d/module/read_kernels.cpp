#include <ATen/core/Tensor.h>
#include <ATen/ops/copy_ops.h>
#include <c10/util/ScopeExit.h>

#include "adapters/c10d/common/errors.h"
#include "adapters/c10d/common/torch_private.h"
#include "adapters/c10d/module/groups.h"
#include "adapters/c10d/module/kernel.h"
#include "adapters/c10d/nccl/device.h"
#include "core/host/host.h"

namespace watchdog {
namespace {

constexpr std::string_view kReadFromGpu = "read from the GPU";
// CUDA stages a copy to the GPU of up to this size, and returns without waiting for the stream.
constexpr size_t kLargestStagedCopy = size_t{64} << 10U;

// Runs a wait for the current stream of a GPU, and records that this thread is blocked in it.
template <typename Wait>
void waitOnGpu(Recorder& recorder, c10::DeviceIndex device, const Wait& wait) {
  ThreadRecord& thread = recorder.thread();
  thread.readsBehind = lastCallOn(c10::cuda::getCurrentCUDAStream(device)).bits;
  ++thread.gpuWaits;
  const auto leave = c10::make_scope_exit([&] {
    thread.readsBehind = 0;
    ++thread.gpuWaits;
  });
  wait();
}

// A blocking copy waits for its stream inside the driver, which holds up other threads' CUDA calls,
// and in torch.save it keeps the GIL too. Waiting ahead of the copy leaves both free for on_hang.
void awaitStream(Recorder& recorder, c10::DeviceIndex device) {
  if (recorder.raises.load(std::memory_order_relaxed)) {
    waitOnGpu(recorder, device, [&] {
      const GilReleased released;
      c10::cuda::getCurrentCUDAStream(device).synchronize();
    });
  }
}

// item(), bool() and float() come to this operator. A read that is blocked at an abort returns
// garbage, so we check for an abort again as it returns.
void readScalar(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto read = [&] { op.redispatchBoxed(keys & kAfterUs, stack); };
  if (keys.highestBackendKey() != c10::BackendComponent::CUDABit) {
    return read();
  }
  const auto groups = currentGroups();
  Recorder* recorder = groups ? &groups->recorder() : nullptr;
  refuseInQuarantine(recorder, kReadFromGpu);
  groups ? waitOnGpu(*recorder, stack->back().toTensor().device().index(), read) : read();
  refuseInQuarantine(recorder, kReadFromGpu);
}

// Every copy of a tensor or a storage comes to this operator, so for speed its kernel is unboxed.
at::Tensor& copyTensor(
    c10::DispatchKeySet keys, at::Tensor& target, const at::Tensor& source, bool nonBlocking) {
  const auto copy = [&]() -> at::Tensor& {
    return at::_ops::copy_::redispatch(keys & kAfterUs, target, source, nonBlocking);
  };
  if (!keys.has_backend(c10::BackendComponent::CUDABit) || source.is_cpu() == target.is_cpu() ||
      source.numel() == 0) {
    return copy();
  }
  const auto groups = currentGroups();
  ThreadRecord* blocked = groups && !nonBlocking ? &groups->recorder().thread() : nullptr;
  const auto noteCopying = [blocked](bool isCopying) {
    if (blocked != nullptr) {
      blocked->isCopying.store(isCopying, std::memory_order_relaxed);
    }
  };
  noteCopying(true);
  const auto leave = c10::make_scope_exit([&] { noteCopying(false); });
  if (source.is_cpu()) {
    if (groups && !nonBlocking && source.numel() * source.itemsize() > kLargestStagedCopy) {
      awaitStream(groups->recorder(), target.device().index());
    }
    return copy();
  }
  Recorder* recorder = groups ? &groups->recorder() : nullptr;
  refuseInQuarantine(recorder, kReadFromGpu);
  if (groups && !nonBlocking) {
    awaitStream(*recorder, source.device().index());
    refuseInQuarantine(recorder, kReadFromGpu);
  }
  copy();
  refuseInQuarantine(recorder, kReadFromGpu);
  return target;
}

} // namespace

std::vector<std::pair<const char*, c10::KernelFunction>> readKernels() {
  return {
      {torch_private::kReadScalar, c10::KernelFunction::makeFromBoxedFunction<&readScalar>()},
      {"aten::copy_", c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(copyTensor))}};
}

} // namespace watchdog
