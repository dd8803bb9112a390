#include "adapters/portable/declared_lane.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/base/detached.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/host/credit.h"

namespace watchdog {
namespace {

std::atomic<StreamEvents*> events{nullptr};

} // namespace

StreamEvents* streamEvents() {
  return events;
}

void setStreamEvents(StreamEvents& given) {
  events = &given;
}

std::shared_ptr<DeclaredLane> DeclaredLane::open(
    std::shared_ptr<Recorder> recorder, Declaration declared) {
  LaneInfo info{
      .world = declared.world,
      .label = printable(declared.name, 60),
      .globalRanks = std::vector<Rank>(declared.size),
      .self = declared.rank,
      .traits = declared.traits,
      .seq = std::make_shared<std::atomic<uint64_t>>(0)};
  std::iota(info.globalRanks.begin(), info.globalRanks.end(), 0);
  recorder->identify(info);
  auto lane = std::make_shared<DeclaredLane>(
      std::move(info), std::move(recorder), std::move(declared.abort));
  lane->recorder->add(lane);
  return lane;
}

DeclaredLane::DeclaredLane(
    LaneInfo laneInfo, std::shared_ptr<Recorder> ofProcess, std::function<void()> abort)
    : Lane(std::move(laneInfo)), recorder(std::move(ofProcess)), abort_(std::move(abort)) {}

Ticket DeclaredLane::begin(
    const Signature& call, std::string_view name, uint16_t marks, Ticket behind) {
  ThreadRecord& thread = recorder->thread();
  thread.hasCalled.store(true, std::memory_order_relaxed);
  const Record record{
      .signature = call,
      .behind = behind,
      .site = creditedSite(*recorder, thread),
      .thread = creditedThread(*recorder, thread),
      .marks = marks,
      .subject = name.empty() ? 0 : recorder->journal.subjectNamed(name)};
  if (isTransfer(call.op)) {
    return beginTransfer(record, 0).first;
  }
  if (has(Trait::MatchesByName)) {
    const bool isNamed = !name.empty() && call.op != Op::Join;
    return beginTransfer(record, isNamed ? static_cast<int64_t>(mixText(0, name) >> 1U) : 0).first;
  }
  const Ticket ticket = beginCollective(issued(), record).first;
  if (ticket.index() % (Ring::kCapacity / 4) == 0) {
    // We wake the monitor now and then, or a fast job would overwrite records it has not read.
    recorder->wakeMonitor();
  }
  return ticket;
}

void DeclaredLane::end(Ticket call, Micros beganAt) {
  const auto record = call.isTransfer() ? read(call) : std::nullopt;
  if (record && record->signature.op == Op::Join) {
    transfers.restartCounts();
    beganAt = INT64_MAX; // A wait in Horovod's join is by design, so it is no slowdown.
  }
  finish({call, 1}, beganAt);
}

void DeclaredLane::loseCount() {
  uncounted = true;
  transfers.loseCount();
}

void DeclaredLane::release() {
  if (abort_) {
    abort_();
  }
}

void DeclaredLane::endOnStream(Ticket call, StreamEvents::Event event) {
  mark({call, 1}, kEntered | kAwaited);
  const std::lock_guard lock(mutex_);
  launched_.push_back({call, std::move(event)});
  try {
    if (!std::exchange(hasPoller_, true)) {
      startDetached("watchdog-cuda", [lane = shared_from_this()] { lane->pollWhileInFlight(); });
    }
  } catch (const std::system_error& error) {
    reportFault("watchdog-cuda", error.what());
  }
}

void DeclaredLane::pollWhileInFlight() {
  while (recorder->active) {
    recorder->pollClock.sleepUntilNextPoll();
    refresh();
    const std::lock_guard polling(polling_);
    const std::lock_guard lock(mutex_);
    if (polled_.empty() && launched_.empty()) {
      hasPoller_ = false;
      return;
    }
  }
}

bool DeclaredLane::isPendingOnAnyLane(Ticket call) const {
  return call && std::ranges::any_of(recorder->lanes(), [&](const auto& lane) {
           return lane->info.number == call.lane() && lane->isPending(call);
         });
}

bool DeclaredLane::refresh() {
  const std::unique_lock polling(polling_, std::try_to_lock);
  if (!polling) {
    return false;
  }
  {
    const std::lock_guard lock(mutex_);
    std::ranges::move(std::exchange(launched_, {}), std::back_inserter(polled_));
  }
  std::erase_if(polled_, [&](const InFlight& each) {
    const Record record = read(each.call).value_or(Record{});
    if (record.behind.lane() == info.number && isPending(record.behind)) {
      return false;
    }
    recorder->queryingSince = steadyMillis();
    const bool hasEnded = each.event();
    recorder->queryingSince = kNever;
    // We have only an end event, so a call counts as started once the one before it has ended.
    mark({each.call, 1}, hasEnded ? kDone : isPendingOnAnyLane(record.behind) ? 0 : kStarted);
    return hasEnded;
  });
  return true;
}

} // namespace watchdog
