#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "adapters/c10d/common/request.h"
#include "core/host/credit.h"
#include "core/record/recorder.h"

namespace watchdog {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using WeakGroup = c10::weak_intrusive_ptr<c10d::ProcessGroup>;

// One intercepted call, on its way to the backend.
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

// What the lanes of all backends share. It keeps neither its group nor its backend alive.
class BackendLane : public Lane, public std::enable_shared_from_this<BackendLane> {
 public:
  struct Origin {
    LaneInfo info;
    std::shared_ptr<Recorder> recorder;
    WeakGroup group;
    c10::DeviceType deviceType;
    bool mayHaveMissedTransfers = true; // for a backend that does not count them
  };
  explicit BackendLane(Origin origin);

  // Records the call and makes it. Returns the Work that the caller should get.
  // Each frame that stays open across the backend costs a mispredicted return, so this has none.
  [[gnu::always_inline]] WorkPtr intercept(Invocation& call) {
    introduce(call);
    return run(call);
  }

  bool mayRaise() const {
    return recorder->raises.load(std::memory_order_relaxed) &&
           recorder->active.load(std::memory_order_relaxed) && canFail();
  }
  // Whether the watchdog speaks before torch's own deadline, which may therefore be moved.
  bool keepsDeadline() const {
    return mayRaise() && !has(Trait::OwnerKeepsDeadline);
  }
  bool isGone() const override {
    return group_.expired();
  }
  void raiseIfFailed(const Signature& call, SiteId site) const;
  // What to throw in place of the backend's error: ours if its cause can be named, else itself.
  std::exception_ptr explained(
      const std::exception_ptr& error, Ticket ticket, const Signature& call, SiteId site);

  const std::shared_ptr<Recorder> recorder;

 protected:
  virtual WorkPtr run(Invocation& call) = 0;
  virtual bool mayBeAPeersFault(const std::exception_ptr& /*error*/) const {
    return true;
  }

  // Adds the call's site and thread to a record.
  Record credit(const Invocation& call, Record base = {}) const;
  // With `inParts`, each tensor of a coalesced call is a collective of its own.
  Batch begin(Request& request, Record base, uint64_t backendCount, bool inParts);
  // Null once the group is gone. A weak reference to the backend itself would put off its
  // destructor, which ends its threads.
  c10::intrusive_ptr<c10d::Backend> lockBackend() const;

 private:
  void introduce(Invocation& call);

  const WeakGroup group_;
  const c10::DeviceType deviceType_;
};

} // namespace watchdog
