#include "adapters/portable/polled_lane.h"

#include <utility>

#include "adapters/portable/gloo_crash.h"
#include "adapters/portable/gloo_traffic.h"

namespace watchdog {
namespace {

std::atomic<bool> isRequested{false};

} // namespace

std::shared_ptr<PolledLane> PolledLane::open(
    Recorder& recorder, LaneInfo info, bool isOnDevice, bool onlyWarns) {
  info.traits = isOnDevice ? Traits{Trait::Polled, Trait::OrderedByStream, Trait::ComparesNothing}
                           : Traits{Trait::Polled, Trait::NoticesLostPeer};
  if (onlyWarns) {
    info.traits.add(Trait::OnlyWarns);
  }
  info.seq = std::make_shared<std::atomic<uint64_t>>(0);
  recorder.identify(info);
  auto lane = std::make_shared<PolledLane>(std::move(info));
  recorder.add(lane);
  return lane;
}

bool PolledLane::takeRequest() {
  return isRequested.exchange(false);
}

void PolledLane::noteFinished(const std::vector<Record>& calls) {
  for (Record call : calls) {
    if (call.slot > finishedUpTo_ && (!stuck_ || call.slot > stuckSlot_)) {
      finishedUpTo_ = call.slot;
      call.marks = kEntered | kDone;
      ring.append(call);
    }
  }
}

Ticket PolledLane::setStuck(Record call) {
  if (!stuck_ || stuckSlot_ != call.slot) {
    clearStuck();
    call.marks = kEntered | kStarted | kAwaited;
    stuck_ = Ticket::of(info.number, false, ring.append(call));
    stuckSlot_ = call.slot;
  }
  return stuck_;
}

// The call is not marked as done, because the thread may only have stopped waiting for it.
void PolledLane::clearStuck() {
  if (const Ticket ticket = std::exchange(stuck_, {})) {
    mark({ticket, 1}, kVoid);
  }
}

bool PolledLane::refresh() {
  if (closed || !isOutOfDate()) {
    return true;
  }
  isRequested = true;
  return false;
}

// A polled lane cannot tell its group's sockets from another's, so this covers all of Gloo's.
Traffic PolledLane::traffic() const {
  return observeGlooSockets([](std::span<const uintptr_t>) { return kNoRank; });
}

void PolledLane::retire() {
  if (hasFailed() && !has(Trait::OrderedByStream)) {
    noteGlooRetired();
  }
}

} // namespace watchdog
