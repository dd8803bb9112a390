#include <ATen/core/dispatch/Dispatcher.h>

#include "adapters/c10d/common/errors.h"
#include "adapters/c10d/common/torch_private.h"
#include "adapters/c10d/module/groups.h"
#include "adapters/c10d/module/kernel.h"
#include "core/base/fault.h"
#include "core/host/host.h"

namespace watchdog {
namespace {

// This call's arguments lie on the dispatcher's stack. Only the calling thread uses the object.
class BoxedInvocation final : public Invocation {
 public:
  BoxedInvocation(
      const OpLayout& layout,
      const c10::OperatorHandle& op,
      c10::DispatchKeySet keys,
      torch::jit::Stack& stack)
      : layout_(layout), op_(op), keys_(keys), stack_(stack) {}

  c10::IValue* arguments() {
    return &stack_[stack_.size() - layout_.argumentCount];
  }

  [[gnu::flatten]] WorkPtr proceed() override {
    op_.redispatchBoxed(keys_ & kAfterUs, &stack_);
    if (!layout_.returnsWork) {
      return nullptr;
    }
    // Moving the Work out of the result spares two atomic instructions. `give` puts a Work back.
    return c10::static_intrusive_pointer_cast<c10d::Work>(std::move(workSlot()).toCapsule());
  }

  [[gnu::flatten]] bool setTimeout(Millis timeout) override {
    c10::IValue* argument = layout_.timeout(arguments());
    if (argument != nullptr) {
      *argument = timeout;
    }
    return argument != nullptr;
  }

  void give(WorkPtr work) {
    if (layout_.returnsWork) {
      workSlot() = c10::IValue::make_capsule(std::move(work));
    }
  }

 private:
  c10::IValue& workSlot() {
    return torch_private::slots(stack_.back().toObjectRef())[0];
  }

  const OpLayout& layout_;
  const c10::OperatorHandle& op_;
  const c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
};

// A Kernel intercepts one c10d operator. All threads share it, so it keeps no state of a call.
class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const OpLayout& layout) : layout_(layout) {}

  [[gnu::always_inline]] void operator()(
      const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    BoxedInvocation call(layout_, op, keys, *stack);
    BackendLane* lane = prepare(call, keys);
    if (quarantine_.isOn()) [[unlikely]] {
      refuseToSendGarbage(lane, call, keys);
    }
    if (lane != nullptr) {
      call.give(lane->intercept(call));
    } else {
      op.redispatchBoxed(keys & kAfterUs, stack);
    }
  }

 private:
  // Refuses to send GPU data that an abort may have spoiled. A failed group raises by itself.
  static void refuseToSendGarbage(
      BackendLane* lane, const Invocation& call, c10::DispatchKeySet keys) {
    if (keys.highestBackendKey() == c10::BackendComponent::CUDABit &&
        (lane == nullptr || (!lane->hasFailed() && call.request.signature.op != Op::Barrier))) {
      refuseInQuarantine(
          lane != nullptr ? lane->recorder.get() : nullptr, "pass GPU tensors to another group");
    }
  }

  // Returns null for a call that passes through, such as one with meta tensors.
  BackendLane* prepare(BoxedInvocation& call, c10::DispatchKeySet keys) const {
    const c10::BackendComponent device = keys.highestBackendKey();
    const bool onCpu = device == c10::BackendComponent::CPUBit;
    if (!onCpu && device != c10::BackendComponent::CUDABit) {
      return nullptr;
    }
    try {
      c10d::ProcessGroup& group = layout_.group(call.arguments());
      BackendLane* lane = laneFor(group, onCpu ? c10::kCPU : c10::kCUDA);
      if (lane != nullptr) {
        layout_.read(call.arguments(), call.request);
      }
      return lane;
    } catch (const std::exception& error) {
      reportFault("a collective", error.what());
      return nullptr;
    }
  }

  const OpLayout layout_;
  const Quarantine& quarantine_ = processHost().quarantine;
};

// A kernel is never unregistered, because another thread may be running it.
void registerKernel(const c10::OperatorName& name, c10::KernelFunction kernel) {
  new c10::RegistrationHandleRAII(
      c10::Dispatcher::singleton().registerImpl(
          name, kKey, std::move(kernel), std::nullopt, nullptr, "collective-watchdog"));
}

using Operators = std::vector<c10::OperatorHandle>;

Operators registerCallKernels() {
  Operators operators;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    const auto layout = op ? OpLayout::of(op->schema()) : std::nullopt;
    if (op && layout) {
      registerKernel(
          name, c10::KernelFunction::makeFromBoxedKernel(
                    c10::BoxedKernel::makeFromFunctor(std::make_unique<Kernel>(*layout))));
      operators.push_back(*op);
    }
  }
  return operators;
}

Operators registerReadKernels() {
  Operators operators;
#ifdef WATCHDOG_NCCL
  for (auto& [name, kernel] : readKernels()) {
    if (const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
        op && !op->hasKernelForDispatchKey(kKey)) {
      registerKernel(op->operator_name(), std::move(kernel));
      operators.push_back(*op);
    }
  }
#endif
  return operators;
}

} // namespace

// Removing a kernel would free it under a thread that is running it. Telling the dispatcher to skip
// its key is safe at any time, and leaves calls as they were without us.
void setIntercepting(bool intercepts) {
  static const auto* const calls = new Operators(registerCallKernels());
  static const auto* const reads = new Operators(registerReadKernels());
  // After an NCCL abort the kernels stay on even past disable(), to refuse spoiled GPU data.
  const bool skips = !intercepts && !processHost().quarantine.isExpected();
  for (const Operators* operators : {calls, reads}) {
    for (const c10::OperatorHandle& op : *operators) {
      torch_private::keyExtractor(op).setOperatorHasFallthroughForKey(kKey, skips);
    }
  }
}

} // namespace watchdog
