#include "adapters/c10d/common/backend_lane.h"

#include "adapters/c10d/common/errors.h"
#include "core/deliver/hold.h"
#include "core/host/host.h"

namespace watchdog {

BackendLane::BackendLane(Origin origin)
    : Lane(std::move(origin.info)),
      recorder(std::move(origin.recorder)),
      group_(std::move(origin.group)),
      deviceType_(origin.deviceType) {}

void BackendLane::introduce(Invocation& call) {
  ThreadRecord& thread = recorder->thread();
  TORCH_CHECK(
      !thread.isRescuing, "watchdog: the on_hang callback may not call ",
      opName(call.request.signature.op),
      " or any other collective, because the other ranks cannot answer. Save what this rank has.");
  thread.hasCalled.store(true, std::memory_order_relaxed);
  call.thread = &thread;
  call.site = creditedSite(*recorder, thread);
  Signature& signature = call.request.signature;
  signature.peer = globalRank(signature.peer);
  raiseIfFailed(signature, call.site);
}

void BackendLane::raiseIfFailed(const Signature& call, SiteId site) const {
  if (hasFailed() && !closed) [[unlikely]] {
    if (const auto incident = failureOf(call)) {
      std::rethrow_exception(raiseOf(*this, incident, site));
    }
  }
}

std::exception_ptr BackendLane::explained(
    const std::exception_ptr& error, Ticket ticket, const Signature& call, SiteId site) {
  ++recorder->failedWaits;
  const GilReleased released;
  // If the watchdog has already failed the group, the backend's error only results from that, so
  // our message leaves its text out.
  const std::string torchsText = failureOf(call) ? "" : textOf(error);
  const auto incident = mayBeAPeersFault(error)
                            ? awaitCause(*recorder, *this, ticket, call, textOf(error))
                            : failureOf(call);
  return incident ? raiseOf(*this, incident, site, torchsText) : error;
}

Batch BackendLane::beginWithLists(
    Request& request, Record& base, uint64_t backendCount, bool inParts) {
  const bool hasSplits = !request.sendBytes.empty();
  base.balance = hasSplits ? splits.balance(request.sendBytes, request.recvBytes) : 0;
  std::vector<Record> parts(inParts ? request.parts.size() : 0, base);
  for (size_t at = 0; at < parts.size(); ++at) {
    parts[at].signature = request.parts[at];
    parts[at].signature.timed = request.signature.timed;
  }
  const Batch batch = beginCollective(backendCount, parts.empty() ? std::span(&base, 1) : parts);
  if (hasSplits) {
    splits.remember(issued(), std::move(request.sendBytes), std::move(request.recvBytes));
  }
  return batch;
}

Batch BackendLane::begin(Request& request, Record base, uint64_t backendCount, bool inParts) {
  base.signature = request.signature;
  if (isTransfer(request.signature.op)) {
    return beginTransfer(base, request.tag);
  }
  const Batch batch = request.sendBytes.empty() && request.parts.empty()
                          ? beginCollective(backendCount, {&base, 1})
                          : beginWithLists(request, base, backendCount, inParts);
  // The monitor is woken now and then, or a fast job would overwrite records before it reads them.
  if (batch.first.index() % (Ring::kCapacity / 4) < batch.size) {
    recorder->wakeMonitor();
  }
  return batch;
}

c10::intrusive_ptr<c10d::Backend> BackendLane::lockBackend() const {
  const auto group = group_.lock();
  const std::lock_guard lock(attachmentMutex_);
  return group && !isDetached_ ? group->getBackend(deviceType_) : nullptr;
}

void BackendLane::detach() {
  closed = true;
  const std::lock_guard lock(attachmentMutex_);
  isDetached_ = true;
}

} // namespace watchdog
