#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "adapters/c10d/common/torch_private.h"
#include "core/base/time.h"
#include "core/model/call.h"

namespace watchdog {

// A Request holds what one call of a c10d operator asks for. Its ranks are group ranks.
struct Request {
  Signature signature;
  std::vector<Signature> parts; // Only a coalesced call has parts.
  std::vector<int64_t> sendBytes; // Only an all_to_all has these sizes, one for each rank.
  std::vector<int64_t> recvBytes;
  int64_t tag = 0;
  Millis timeout = -1; // This is negative unless the call has a timeout of its own.
  bool async = true;
  bool hasList = false; // If true, an all_gather or reduce_scatter has one tensor for each rank.
  c10::DeviceIndex device = -1;
};

// An OpLayout finds an operator's arguments by name, as their order changes with torch's version.
class OpLayout {
 public:
  // Returns nothing for an operator that we do not know.
  static std::optional<OpLayout> of(const c10::FunctionSchema& schema);

  c10d::ProcessGroup& group(const c10::IValue* arguments) const;
  void read(const c10::IValue* arguments, Request& request) const;
  c10::IValue* timeout(c10::IValue* arguments) const {
    return timeout_ < 0 ? nullptr : &arguments[timeout_];
  }

  size_t argumentCount = 0;
  bool returnsWork = false; // If true, the operator's last result is its Work.

 private:
  [[gnu::noinline]] void readSplits(const c10::IValue* arguments, Request& request) const;
  [[gnu::noinline]] void readParts(const c10::IValue* arguments, Request& request) const;

  Op op_ = Op::Barrier;
  bool coalesced_ = false;
  int group_ = -1;
  int reduceOp_ = -1;
  int peer_ = -1;
  int tag_ = -1;
  int async_ = -1;
  int timeout_ = -1;
  int outputSplits_ = -1;
  int inputSplits_ = -1;
};

// Returns the C++ object in a boxed custom class, without toCustomClass's checks and copies.
template <typename Class>
Class* unboxed(const c10::IValue& boxed) {
  const c10::IValue& capsule = boxed.toObjectRef().getSlot(0);
  return static_cast<Class*>(torch_private::pointerIn(capsule));
}

} // namespace watchdog
