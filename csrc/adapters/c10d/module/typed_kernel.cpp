#include "adapters/c10d/module/typed_kernel.h"

#include "adapters/c10d/module/groups.h"
#include "core/base/fault.h"

namespace watchdog {

template <typename Value>
BackendLane* KernelOfOperator::prepare(
    const Value* arguments, c10::DispatchKeySet keys, Request& request) const {
  const c10::BackendComponent device = keys.highestBackendKey();
  const bool onCpu = device == c10::BackendComponent::CPUBit;
  if (!onCpu && device != c10::BackendComponent::CUDABit) {
    return nullptr;
  }
  try {
    c10d::ProcessGroup& group = layout.group(arguments);
    BackendLane* lane = laneFor(group, onCpu ? c10::kCPU : c10::kCUDA);
    if (lane != nullptr) {
      layout.read(arguments, group.getSize(), request);
    }
    return lane;
  } catch (const std::exception& error) {
    reportFault("a collective", error.what());
    return nullptr;
  }
}

template BackendLane* KernelOfOperator::prepare(
    const c10::IValue*, c10::DispatchKeySet, Request&) const;

namespace {

template <typename Value>
Argument viewOf(Value& value) {
  using Plain = std::remove_const_t<Value>;
  if constexpr (std::is_same_v<Plain, at::TensorList> || std::is_same_v<Plain, at::Tensor>) {
    return {.tensors = value};
  } else if constexpr (std::is_same_v<Plain, int64_t>) {
    return {.number = value, .object = &value};
  } else if constexpr (std::is_same_v<Plain, bool>) {
    return {.number = value};
  } else if constexpr (requires { value.use_count(); }) {
    return {.object = value.get()};
  } else {
    return {};
  }
}

// A call whose arguments are those of a C++ function. It lives on the caller's thread.
template <typename Result, typename Redispatch>
class TypedInvocation final : public Invocation {
 public:
  TypedInvocation(const Redispatch& redispatch, const Argument* timeout)
      : redispatch_(redispatch), timeout_(timeout) {}

  WorkPtr proceed() override {
    result = redispatch_();
    return std::move(work());
  }
  bool setTimeout(Millis timeout) override {
    if (timeout_ != nullptr) {
      *static_cast<int64_t*>(timeout_->object) = timeout;
    }
    return timeout_ != nullptr;
  }
  WorkPtr& work() {
    if constexpr (std::is_same_v<Result, WorkPtr>) {
      return result;
    } else {
      return std::get<WorkPtr>(result);
    }
  }

  Result result;

 private:
  const Redispatch& redispatch_;
  const Argument* timeout_;
};

template <typename Result, typename... Arguments>
Result callTyped(c10::OperatorKernel* functor, c10::DispatchKeySet keys, Arguments... arguments) {
  const auto& kernel = *static_cast<KernelOfOperator*>(functor);
  const auto redispatch = [&] {
    return torch_private::entryOf(kernel.op)
        .lookup(keys & kAfterUs)
        .template call<Result, Arguments...>(
            kernel.op, keys & kAfterUs, std::forward<Arguments>(arguments)...);
  };
  const std::array views{viewOf(arguments)...};
  TypedInvocation<Result, decltype(redispatch)> call(
      redispatch, kernel.layout.timeout(views.data()));
  BackendLane* lane = kernel.prepare(views.data(), keys, call.request);
  if (lane == nullptr) {
    return redispatch();
  }
  call.work() = lane->intercept(call);
  return std::move(call.result);
}

// Null unless torch's own kernels have exactly this signature.
template <typename Result, typename... Arguments>
void* ifTyped(const c10::OperatorHandle& op) {
  return torch_private::signatureOf(op) == c10::impl::CppSignature::make<Result(Arguments...)>()
             ? reinterpret_cast<void*>(&callTyped<Result, Arguments...>)
             : nullptr;
}

// A collective ends with whether it is async, its timeout and, in a newer torch, a configuration.
template <typename Options, typename Output, typename... First>
void* ifCollective(const c10::OperatorHandle& op) {
  using Result = std::tuple<Output, WorkPtr>;
  if constexpr (requires(Options options) { options.config; }) {
    return ifTyped<Result, First..., bool, int64_t, decltype(Options::config)>(op);
  } else {
    return ifTyped<Result, First..., bool, int64_t>(op);
  }
}

} // namespace

void* typedKernelFor(const c10::OperatorHandle& op) {
  using Group = const c10::intrusive_ptr<c10d::ProcessGroup>&;
  using Operator = const c10::intrusive_ptr<c10d::ReduceOp>&;
  using Options = c10d::AllreduceOptions;
  using at::Tensor;
  using at::TensorList;
  const std::string& name = op.operator_name().name;
  if (!isAvailable(Feature::TypedCalls)) {
    return nullptr;
  }
  if (name == "c10d::allreduce_") {
    return ifCollective<
        Options, std::vector<Tensor>, TensorList, Group, Operator, const std::optional<Tensor>&>(
        op);
  }
  if (name == "c10d::_allgather_base_") {
    return ifCollective<Options, Tensor, Tensor&, Tensor&, Group>(op);
  }
  if (name == "c10d::_reduce_scatter_base_") {
    return ifCollective<Options, Tensor, Tensor&, Tensor&, Group, Operator>(op);
  }
  if (name == "c10d::send" || name == "c10d::recv_") {
    return ifTyped<WorkPtr, TensorList, Group, int64_t, int64_t>(op);
  }
  return nullptr;
}

} // namespace watchdog
