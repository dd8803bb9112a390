#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "adapters/c10d/common/backend_lane.h"
#include "adapters/c10d/common/torch_private.h"

namespace watchdog {

class ForwardingWork : public c10d::Work {
 public:
  explicit ForwardingWork(WorkPtr inner)
      : Work(torch_private::rank(*inner), torch_private::opType(*inner)),
        inner_(std::move(inner)) {}

  bool isCompleted() override {
    return inner_->isCompleted();
  }
  bool isSuccess() const override {
    return inner_->isSuccess();
  }
  std::exception_ptr exception() const override {
    return inner_->exception();
  }
  int sourceRank() const override {
    return inner_->sourceRank();
  }
  std::vector<at::Tensor> result() override {
    return inner_->result();
  }
  void synchronize() override {
    inner_->synchronize();
    leaveRegistry();
  }
  void abort() override {
    inner_->abort();
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    return inner_->getFutureResult();
  }
  float getDuration() const override {
    return inner_->getDuration();
  }
  uint64_t getSequencenumber() const override {
    return inner_->getSequencenumber();
  }
  // These two override methods that only newer versions of torch have.
  // NOLINTBEGIN(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  bool hasFutureResult() const {
    return torch_private::hasFutureResult(*inner_);
  }
  std::chrono::milliseconds getTimeout() const {
    return torch_private::timeoutOfWork(*inner_);
  }
  // NOLINTEND(modernize-use-override,clang-diagnostic-inconsistent-missing-override)

 protected:
  // Removes this wrapper from torch's registry of Works in flight, which the inner Work cannot do.
  // That takes a lock, so we skip it if the only reference is the caller's and not the registry's.
  void leaveRegistry() {
    if (c10::raw::intrusive_ptr::use_count(this) > 1) {
      Work::synchronize();
    }
  }

  WorkPtr inner_;
};

} // namespace watchdog
