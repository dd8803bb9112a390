#include "adapters/c10d/common/request.h"

#include <algorithm>
#include <array>

#include "core/base/text.h"

namespace watchdog {
namespace {

// Operators are matched by prefix, in this order, so "reduce_scatter" must precede "reduce".
constexpr auto kFamilies = std::to_array<std::pair<std::string_view, Op>>({
    {"allreduce", Op::AllReduce},
    {"allgather", Op::AllGather},
    {"alltoall", Op::AllToAll},
    {"reduce_scatter", Op::ReduceScatter},
    {"reduce", Op::Reduce},
    {"broadcast", Op::Broadcast},
    {"gather", Op::Gather},
    {"scatter", Op::Scatter},
    {"barrier", Op::Barrier},
    {"monitored_barrier", Op::MonitoredBarrier},
    {"send", Op::Send},
    {"recv", Op::Recv},
});

// An Extent sums the sizes of a tensor, or of nested lists of tensors.
struct Extent {
  const at::Tensor* first = nullptr;
  int64_t count = 0;
  int64_t bytes = 0;
  bool sparse = false;

  explicit Extent(const c10::IValue& tensors) {
    tensors.isTensor() ? add(tensors.toTensor()) : addList(tensors);
  }

  void addList(const c10::IValue& tensors) {
    for (const c10::IValue& each : tensors.toListRef()) {
      each.isTensor() ? add(each.toTensor()) : addList(each);
    }
  }

  [[gnu::always_inline]] void add(const at::Tensor& tensor) {
    if (tensor.defined()) {
      const int64_t elements = tensor.numel();
      first = first != nullptr ? first : &tensor;
      count += elements;
      bytes += elements * static_cast<int64_t>(tensor.itemsize());
      sparse = sparse || tensor.is_sparse();
    }
  }
};

// Fills in the sizes from an operator's first two arguments, and returns the device.
c10::DeviceIndex measure(
    const c10::IValue& first, const c10::IValue& second, Signature& signature) {
  const Op op = signature.op;
  const bool showsInput =
      op == Op::AllGather || op == Op::Gather || op == Op::ReduceScatter || op == Op::AllToAll;
  const Extent shown(showsInput ? second : first);
  if (shown.first == nullptr) {
    return -1;
  }
  if (op != Op::Barrier && op != Op::MonitoredBarrier) {
    signature.dtype = static_cast<uint8_t>(shown.first->scalar_type());
    signature.count = shown.count;
    // The inputs of an all_gather may be uneven, but every rank has the same total.
    signature.bytes = op == Op::AllGather ? Extent(first).bytes : shown.bytes;
  }
  if (shown.sparse || op == Op::AllToAll) {
    signature.bytes = Signature::kAnySize;
  }
  return shown.first->device().index();
}

// Returns whether the argument lists a separate tensor for each rank. A list that repeats one
// tensor does not count, because torch treats it like a single tensor.
bool isListByRank(const c10::IValue& tensors) {
  if (!tensors.isList() || tensors.toListRef().empty() || !tensors.toListRef()[0].isList()) {
    return false;
  }
  const auto list = tensors.toListRef()[0].toListRef();
  return list.size() > 1 && !list[0].toTensor().is_same(list[1].toTensor());
}

std::vector<int64_t> bytesByRank(
    const c10::IValue& tensors, const c10::IValue* splits, int groupSize) {
  std::vector<int64_t> bytes;
  bytes.reserve(groupSize);
  if (splits == nullptr) {
    for (const c10::IValue& tensor : tensors.toListRef()) {
      bytes.push_back(Extent(tensor).bytes);
    }
    return bytes;
  }
  const Extent whole(tensors);
  const int64_t rows = whole.first != nullptr && whole.first->dim() > 0 ? whole.first->size(0) : 0;
  for (const c10::IValue& split : splits->toListRef()) {
    bytes.push_back(rows > 0 ? split.toInt() * (whole.bytes / rows) : 0);
  }
  bytes.resize(groupSize, whole.bytes / groupSize); // Without splits, the shares are equal.
  return bytes;
}

} // namespace

std::optional<OpLayout> OpLayout::of(const c10::FunctionSchema& schema) {
  const auto find = [&](std::string_view name) {
    return schema.argumentIndexWithName(name).value_or(-1);
  };
  std::string_view name = schema.name();
  name.remove_prefix(name.find_first_not_of('_', name.find("::") + 2));
  const auto* family = std::find_if(kFamilies.begin(), kFamilies.end(), [&](const auto& each) {
    return name.starts_with(each.first);
  });
  OpLayout layout;
  layout.group_ = find("process_group");
  if (family == kFamilies.end() || layout.group_ < 1) {
    return std::nullopt;
  }
  layout.op_ = family->second;
  layout.argumentCount = schema.arguments().size();
  layout.returnsWork = !schema.returns().empty();
  layout.coalesced_ = name.ends_with("_coalesced_") && !name.starts_with("allgather_coalesced");
  layout.reduceOp_ = find("reduce_op");
  layout.peer_ = std::max({find("root_rank"), find("src"), find("dst")});
  layout.tag_ = find("tag");
  layout.async_ = find("async_op");
  layout.timeout_ = find("timeout");
  layout.outputSplits_ = find("output_split_sizes");
  layout.inputSplits_ = find("input_split_sizes");
  return layout;
}

c10d::ProcessGroup& OpLayout::group(const c10::IValue* arguments) const {
  return *unboxed<c10d::ProcessGroup>(arguments[group_]);
}

void OpLayout::readSplits(const c10::IValue* arguments, Request& request) const {
  const int groupSize = group(arguments).getSize();
  const bool flat = inputSplits_ >= 0;
  request.recvBytes =
      bytesByRank(arguments[0], flat ? &arguments[outputSplits_] : nullptr, groupSize);
  request.sendBytes =
      bytesByRank(arguments[1], flat ? &arguments[inputSplits_] : nullptr, groupSize);
}

void OpLayout::readParts(const c10::IValue* arguments, Request& request) const {
  const auto outputs = arguments[0].toListRef();
  const auto inputs = arguments[group_ - 1].toListRef();
  const size_t count = std::min(outputs.size(), inputs.size());
  request.parts.assign(count, request.signature);
  for (size_t at = 0; at < count; ++at) {
    measure(outputs[at], inputs[at], request.parts[at]);
  }
}

void OpLayout::read(const c10::IValue* arguments, Request& request) const {
  Signature& signature = request.signature;
  signature.op = op_;
  request.timeout = timeout_ >= 0 ? std::min(arguments[timeout_].toInt(), kNever) : -1;
  signature.timed = request.timeout >= 0;
  signature.peer = peer_ >= 0 ? static_cast<Rank>(arguments[peer_].toInt()) : kNoRank;
  signature.reduceOp =
      reduceOp_ >= 0 ? torch_private::reduceOpType(*unboxed<c10d::ReduceOp>(arguments[reduceOp_]))
                     : 0;
  request.tag = tag_ >= 0 ? arguments[tag_].toInt() : 0;
  request.async = async_ < 0 || arguments[async_].toBool();
  request.device = measure(arguments[0], arguments[1], signature);
  if (op_ == Op::AllGather || op_ == Op::ReduceScatter) {
    request.hasList = isListByRank(arguments[op_ == Op::AllGather ? 0 : 1]);
  }
  if (op_ == Op::AllToAll) {
    readSplits(arguments, request);
  } else if (coalesced_) {
    readParts(arguments, request);
  }
}

} // namespace watchdog
