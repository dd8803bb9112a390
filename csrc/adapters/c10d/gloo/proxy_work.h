#pragma once

#include <memory>

#include "adapters/c10d/common/forwarding_work.h"
#include "adapters/c10d/gloo/gloo_lane.h"

namespace watchdog {

// Wraps a Gloo Work, to record which thread waits for it and to raise our error from wait().
class ProxyWork final : public ForwardingWork {
 public:
  struct Facts {
    Batch batch;
    Signature call;
    SiteId site = 0;
    bool followed = false; // If true, a callback marks the call as done, and wait() need not.
    bool hasFuture = false;
    bool moved = false; // We have postponed Gloo's timeout, and must enforce it ourselves.
  };

  ProxyWork(std::shared_ptr<GlooLane> lane, WorkPtr inner, const Facts& facts);
  ~ProxyWork() override;
  // Marks an async call as done when its Future completes, and keeps the proxy until then.
  static void finishWithFuture(c10::intrusive_ptr<ProxyWork> proxy);

  bool wait(std::chrono::milliseconds timeout) override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  bool isCompleted() override;
  void blockCurrentStream() override;
  // NOLINTNEXTLINE(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  std::chrono::milliseconds getTimeout() const { // This is virtual only in newer versions of torch.
    return facts_.moved
               ? std::chrono::milliseconds(lane_->torchTimeoutOf(isTransfer(facts_.call.op)))
               : ForwardingWork::getTimeout();
  }

 private:
  [[gnu::noinline]] bool waitForTransfer(std::chrono::milliseconds timeout);
  std::exception_ptr onError(std::chrono::milliseconds timeout, Millis waitedFrom);
  [[gnu::noinline]] void raiseIfSpoiled(bool completed, bool hadEnded) const;
  void follow();
  void settle();

  const std::shared_ptr<GlooLane> lane_;
  const Facts facts_;
  std::atomic<bool> accountedFor_; // The call is marked as done, or a callback will mark it.
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

} // namespace watchdog
