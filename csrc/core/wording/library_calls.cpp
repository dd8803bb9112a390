#include <algorithm>
#include <array>

#include "core/wording/phrases.h"

namespace watchdog {
namespace {

// KnownCaller is a frame of a library by which a call gets the name that the library's users know.
struct KnownCaller {
  std::string_view file; // The frame's path contains this.
  std::string_view function; // The frame's function name contains this.
  std::string_view before; // The op's name goes between `before` and `after`.
  std::string_view after;
};

// The first row that matches any of the library frames above the call wins.
constexpr auto kKnownCallers = std::to_array<KnownCaller>({
    {"/lightning/", "log", "", ", in self.log(sync_dist=True)"},
    {"/torchmetrics/metric.py", "", "", ", in Metric.compute"},
    {"/torch/distributed/checkpoint/", "", "", ", in a distributed checkpoint"},
    {"/torch/distributed/tensor/_api.py", "full_tensor", "", ", in DTensor.full_tensor"},
    {"/torch/distributed/fsdp/", "", "FSDP ", ""},
    {"/torch/distributed/tensor/", "", "DTensor ", ""},
    {"/torch/distributed/pipelining/", "", "pipeline ", ""},
    {"/torch/distributed/algorithms/join.py", "", "", ", in DDP's join"},
    {"/torch/nn/modules/_functions.py", "", "SyncBatchNorm ", ""},
    {"/torch/nn/parallel/distributed.py", "_buffers", "DDP buffer ", " in forward"},
    {"/torch/nn/parallel/distributed.py", "__init__", "DDP set-up ", ""},
    {"/torch/nn/parallel/distributed.py", "_pre_forward", "DDP bucket ", " in forward"},
    {"/distributed_c10d.py", "all_gather_object", "", ", in all_gather_object"},
    {"/distributed_c10d.py", "broadcast_object", "", ", in broadcast_object_list"},
    {"/distributed_c10d.py", "gather_object", "", ", in gather_object"},
});

// DDP's reducer is C++, so its calls have no Python frame below backward().
bool comesFromBackward(const Stack& stack) {
  for (const Frame& frame : stack) {
    if (contains(frame.file, "/torch/autograd/")) {
      return frame.function != "apply";
    }
    if (!contains(frame.file, "/ddp_comm_hooks/") &&
        !contains(frame.file, "/distributed_c10d.py") && !contains(frame.file, "/c10d_logger.py")) {
      return false;
    }
  }
  return false;
}

// Returns ", in accelerate's reduce()" if the user's code called into a package other than torch.
std::string packageEntry(const Stack& stack) {
  const auto user = std::ranges::find_if(stack, &Frame::user);
  if (user == stack.begin() || user == stack.end()) {
    return "";
  }
  const Frame& entry = *(user - 1);
  const std::string_view path = pathInPackages(entry.file);
  if (path.empty() || contains(entry.file, "/torch/")) {
    return "";
  }
  return cat(", in ", path.substr(0, path.find_first_of("/.")), "'s ", entry.function, "()");
}

} // namespace

std::string libraryCallOf(Op op, const Stack& stack) {
  if (op == Op::AllReduce && comesFromBackward(stack)) {
    return "DDP gradient all_reduce in backward";
  }
  const auto user = std::ranges::find_if(stack, &Frame::user);
  for (const KnownCaller& rule : kKnownCallers) {
    const auto matches = [&](const Frame& each) {
      const bool whole = rule.function == "log"; // "log" is part of too many other names.
      return (whole ? each.function == rule.function : contains(each.function, rule.function)) &&
             contains(each.file, rule.file);
    };
    if (std::any_of(stack.begin(), user, matches)) {
      return cat(rule.before, opName(op), rule.after);
    }
  }
  return cat(opName(op), packageEntry(stack));
}

std::string subjectOf(const Snapshot& own, const Call& call) {
  if (const std::string name = own.rankContext->subjectName(call.subject); !name.empty()) {
    return cat(" for ", name);
  }
  if (call.signature.op == Op::AllReduce && comesFromBackward(own.site(call.site))) {
    for (const GradientBucket& bucket : own.rankContext->buckets) {
      if (bucket.count == call.signature.count || bucket.count == 0) {
        return cat(" for ", bucket.name);
      }
    }
  }
  return "";
}

} // namespace watchdog
