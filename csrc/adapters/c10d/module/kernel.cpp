#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include "adapters/c10d/common/torch_private.h"
#include "adapters/c10d/module/groups.h"
#include "adapters/c10d/module/kernel.h"
#include "core/base/fault.h"
#ifdef WATCHDOG_NCCL
#include "adapters/c10d/nccl/device.h"
#endif

namespace watchdog {
namespace {

constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kAfterUs(c10::DispatchKeySet::FULL_AFTER, kKey);

// A call whose arguments lie on the dispatcher's stack. It lives on the caller's thread.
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

  WorkPtr proceed() override {
    op_.redispatchBoxed(keys_ & kAfterUs, &stack_);
    if (!layout_.returnsWork) {
      return nullptr;
    }
    // Moved out, which spares two locked instructions. `give` fills the slot again.
    return c10::static_intrusive_pointer_cast<c10d::Work>(std::move(workSlot()).toCapsule());
  }

  bool setTimeout(Millis timeout) override {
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

// Stands in front of one c10d operator, for all threads. It keeps no state of a call.
class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const OpLayout& layout) : layout_(layout) {}

  [[gnu::always_inline]] void operator()(
      const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    BoxedInvocation call(layout_, op, keys, *stack);
    if (BackendLane* lane = prepare(call, keys)) {
      call.give(lane->intercept(call));
    } else {
      op.redispatchBoxed(keys & kAfterUs, stack);
    }
  }

 private:
  // Null for a call that passes through, such as one with meta tensors.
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
        layout_.read(call.arguments(), group.getSize(), call.request);
      }
      return lane;
    } catch (const std::exception& error) {
      reportFault("a collective", error.what());
      return nullptr;
    }
  }

  const OpLayout layout_;
};

#ifdef WATCHDOG_NCCL
// Stands in front of what item(), bool() and float() come to. On a GPU, that waits for the stream.
class ReadKernel final : public c10::OperatorKernel {
 public:
  void operator()(
      const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto groups =
        keys.highestBackendKey() == c10::BackendComponent::CUDABit ? currentGroups() : nullptr;
    ThreadRecord* thread = groups ? &groups->recorder().thread() : nullptr;
    if (thread != nullptr) {
      thread->readsBehind =
          lastCallOn(c10::cuda::getCurrentCUDAStream(stack->back().toTensor().device().index()))
              .bits;
    }
    const auto leave = c10::make_scope_exit([&] {
      if (thread != nullptr) {
        thread->readsBehind = 0;
      }
    });
    op.redispatchBoxed(keys & kAfterUs, stack);
  }
};
#endif

// Never undone: see setIntercepting.
template <typename Functor>
void registerKernel(const c10::OperatorName& name, std::unique_ptr<Functor> functor) {
  auto kernel = c10::KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::move(functor)));
  new c10::RegistrationHandleRAII(
      c10::Dispatcher::singleton().registerImpl(
          name, kKey, std::move(kernel), std::nullopt, nullptr, "collective-watchdog"));
}

std::vector<c10::OperatorHandle> registerKernels() {
  std::vector<c10::OperatorHandle> operators;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    const auto layout = op ? OpLayout::of(op->schema()) : std::nullopt;
    if (op && layout) {
      registerKernel(name, std::make_unique<Kernel>(*layout));
      operators.push_back(*op);
    }
  }
#ifdef WATCHDOG_NCCL
  if (const auto read = dispatcher.findSchema({torch_private::kReadScalar, ""});
      read && !read->hasKernelForDispatchKey(kKey)) {
    registerKernel(read->operator_name(), std::make_unique<ReadKernel>());
    operators.push_back(*read);
  }
#endif
  return operators;
}

} // namespace

// Removing a kernel would free it under a thread that is running it. Telling the dispatcher to skip
// its key is safe at any time, and leaves calls as they were without us.
void setIntercepting(bool intercepts) {
  static const auto* const operators = new std::vector(registerKernels());
  for (const c10::OperatorHandle& op : *operators) {
    torch_private::keyExtractor(op).setOperatorHasFallthroughForKey(kKey, !intercepts);
  }
}

} // namespace watchdog
