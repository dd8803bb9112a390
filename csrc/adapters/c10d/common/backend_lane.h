#pragma once

#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "adapters/c10d/common/request.h"
#include "core/host/credit.h"
#include "core/record/recorder.h"

namespace watchdog {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using WeakGroup = c10::weak_intrusive_ptr<c10d::ProcessGroup>;

// An Invocation is one intercepted call, on its way to the backend.
class Invocation {
 public:
  // Hands the call to the backend. The Work may be null.
  virtual WorkPtr proceed() = 0;
  // Returns false if the operator takes no timeout.
  virtual bool setTimeout(Millis timeout) = 0;

  Request request;
  ThreadRecord* thread = nullptr;
  SiteId site = 0;

 protected:
  ~Invocation() = default;
};

// This base class records the calls of a Gloo or NCCL backend. It does not keep the backend alive.
class BackendLane : public Lane, public std::enable_shared_from_this<BackendLane> {
 public:
  struct Origin {
    LaneInfo info;
    std::shared_ptr<Recorder> recorder;
    WeakGroup group;
    c10::DeviceType deviceType;
    // If true, the group may have made sends or receives before we began to watch it.
    bool mayHaveMissedTransfers = true;
  };
  explicit BackendLane(Origin origin);

  // Records the call and makes it. Returns the Work that the caller should get. This is inlined,
  // because each frame that is open while the backend runs costs a mispredicted return.
  [[gnu::always_inline]] WorkPtr intercept(Invocation& call) {
    introduce(call);
    return run(call);
  }

  bool mayRaise() const {
    return recorder->raises.load(std::memory_order_relaxed) &&
           recorder->active.load(std::memory_order_relaxed) && canFail();
  }
  // Returns whether we raise before torch's timeout would, so that we may postpone that timeout.
  bool keepsDeadline() const {
    return mayRaise() && !has(Trait::OwnerKeepsDeadline);
  }
  bool isGone() const override {
    return group_.expired();
  }
  // Returns whether the backend, which has failed, is done with the tensors of its calls.
  virtual bool isDrained() const = 0;
  // Closes the lane, and keeps it from using the group's backend, which is about to be replaced.
  void detach();
  void raiseIfFailed(const Signature& call, SiteId site) const;
  // Returns what to throw: a HangError if the backend's error is diagnosed, or else that error.
  std::exception_ptr explained(
      const std::exception_ptr& error, Ticket ticket, const Signature& call, SiteId site);

  const std::shared_ptr<Recorder> recorder;

 protected:
  virtual WorkPtr run(Invocation& call) = 0;
  virtual bool mayBeAPeersFault(const std::exception_ptr& /*error*/) const {
    return true;
  }

  Record credit(const Invocation& call, Record base = {}) const {
    base.site = call.site;
    base.subject = call.thread->subject;
    base.thread = creditedThread(*recorder, *call.thread);
    return base;
  }
  // Records a call. With `inParts`, each tensor of a coalesced call counts as one collective.
  Batch begin(Request& request, Record base, uint64_t backendCount, bool inParts);
  // Returns null once the group is gone. A weak reference to the backend itself would put off its
  // destructor, which ends its threads.
  c10::intrusive_ptr<c10d::Backend> lockBackend() const;

 private:
  void introduce(Invocation& call);
  [[gnu::noinline]] Batch beginWithLists(
      Request& request, Record& base, uint64_t backendCount, bool inParts);

  const WeakGroup group_;
  const c10::DeviceType deviceType_;
  mutable std::mutex
      attachmentMutex_; // This guards `isDetached_`, and reading the group's backend.
  bool isDetached_ = false;
};

} // namespace watchdog
