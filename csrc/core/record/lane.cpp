#include "core/record/lane.h"

#include <sched.h>

#include <algorithm>

#include "core/base/text.h"

namespace watchdog {

void Lane::SpinLock::lock() {
  while (held_.exchange(true, std::memory_order_acquire)) {
    sched_yield();
  }
}

Lane::Lane(LaneInfo laneInfo)
    : info(std::move(laneInfo)),
      members(info.globalRanks),
      ring(!has(Trait::HidesEnds) && !has(Trait::Polled)),
      splits(info.globalRanks, info.self),
      issued_(info.base) {}

// Returns the position after which the next collective is matched with other ranks' calls. Gloo
// matches by its own count, which also covers calls that we never saw. NCCL matches by order, and
// torch's count leaves out graph replays and the parts of a coalesced block, so we count.
uint64_t Lane::alignedSlot(uint64_t backendCount) {
  const uint64_t own = issued_.load(std::memory_order_relaxed);
  if (has(Trait::PairsByCount)) {
    return std::max(own, backendCount);
  }
  if (own != backendCount) {
    drifted.store(true, std::memory_order_relaxed);
  }
  return own;
}

void Lane::skipTo(uint64_t backendCount) {
  const std::lock_guard lock(issuing_);
  issued_ = std::max(issued(), backendCount);
  *info.seq = issued();
}

void Lane::setAlarm(Ticket call, Micros now) const {
  if (alarmClock) {
    alarmClock->onBegin(call.bits, now);
  }
}

// Every collective runs this function with cold CPU caches, so all that it calls is inlined.
[[gnu::flatten]] Batch Lane::beginCollective(uint64_t backendCount, std::span<Record> parts) {
  // Only other callers contend for this lock, never the monitor.
  const std::lock_guard lock(issuing_);
  uint64_t slot = alignedSlot(backendCount);
  const uint64_t seq = nextSeq();
  const Micros now = steadyMicros();
  const Ticket first = Ticket::of(info.number, false, ring.newest() + 1);
  for (Record& record : parts) {
    record.slot = ++slot;
    record.seq = seq;
    record.issuedAt = now;
    ring.append(record);
  }
  issued_.store(slot, std::memory_order_release);
  setAlarm(first, now);
  return {first, static_cast<uint32_t>(parts.size()), now};
}

Batch Lane::beginTransfer(Record record, int64_t tag) {
  record.issuedAt = steadyMicros();
  const Ticket ticket = Ticket::of(info.number, true, transfers.begin(record, tag));
  setAlarm(ticket, record.issuedAt);
  return {ticket, 1, record.issuedAt};
}

void Lane::withdraw(Batch batch) {
  mark(batch, kVoid);
  if (batch.first.isTransfer()) {
    return;
  }
  const std::lock_guard lock(issuing_);
  if (ring.newest() == batch.at(batch.size - 1).index()) {
    issued_ -= batch.size;
    // The call's sequence number is reused, unless the group's other backend has taken the next.
    uint64_t seq = read(batch.first).value_or(Record{}).seq;
    info.seq->compare_exchange_strong(seq, seq - 1);
  }
}

void Lane::markAt(Batch batch, uint16_t marks, Micros now) {
  if (batch.first.isTransfer()) [[unlikely]] {
    transfers.mark(batch.first.index(), marks, now);
    return;
  }
  for (uint32_t part = 0; part < batch.size; ++part) {
    ring.mark(batch.first.index() + part, marks, now);
  }
}

[[gnu::flatten]] void Lane::mark(Batch batch, uint16_t marks) {
  markAt(batch, marks, (marks & (kBeginningMarks | kDone)) != 0 ? steadyMicros() : 0);
}

[[gnu::flatten]] void Lane::hold(Batch batch) {
  const Micros now = steadyMicros();
  // The end of a later call may have stopped the timer that wakes the monitor, so we set it again.
  setAlarm(batch.first, now);
  markAt(batch, kHolds, now);
}

[[gnu::flatten]] void Lane::finish(Batch batch, Micros beganAt) {
  const Micros now = steadyMicros();
  markAt(batch, kDone, now);
  if (alarmClock) {
    alarmClock->onEnd(batch.first.bits);
  }
  // Waits during start-up say nothing about which rank is usually late.
  constexpr uint64_t kWarmUpCalls = 8;
  if (batch.first.index() > kWarmUpCalls && beganAt < now) {
    waited.add(1000 * beganAt, 1000 * now);
  }
}

std::optional<Record> Lane::read(Ticket ticket) const {
  if (!ticket.isTransfer()) {
    return ring.read(ticket.index());
  }
  const auto open = transfers.find(ticket.index());
  return open ? std::optional(open->record) : std::nullopt;
}

bool Lane::isPending(Ticket ticket) const {
  if (!ticket.isTransfer()) {
    return ring.isPending(ticket.index());
  }
  const auto record = read(ticket);
  return record && record->isPending();
}

bool Lane::hasPendingCalls() const {
  for (uint64_t index = ring.newest(); index >= ring.oldest(); --index) {
    if (ring.isPending(index)) {
      return true;
    }
  }
  return ring.hasBacklog() || (has(Trait::OrderedByStream) && !transfers.open(1).empty());
}

void Lane::setError(Ticket ticket, const std::string& text) {
  const std::lock_guard lock(troubleMutex_);
  errors_[ticket.bits] = text.empty() ? "unknown error" : printable(text, 600);
  hasErrors_ = true;
}

void Lane::clearError(Ticket ticket) {
  const std::lock_guard lock(troubleMutex_);
  errors_.erase(ticket.bits);
  hasErrors_ = !errors_.empty();
}

std::map<uint64_t, std::string> Lane::errors() const {
  if (!hasErrors_) {
    return {};
  }
  const std::lock_guard lock(troubleMutex_);
  return errors_;
}

void Lane::fail(const std::shared_ptr<Incident>& incident) {
  const std::lock_guard lock(troubleMutex_);
  incidents_.push_back(incident);
  failed_ = true;
}

std::shared_ptr<Incident> Lane::failureOf(const Signature& call) const {
  if (!hasFailed()) {
    return nullptr;
  }
  const std::lock_guard lock(troubleMutex_);
  for (const auto& incident : incidents_) {
    const RankSet& cutOff = incident->verdict.cutOffIn(info.id);
    const bool sparesTransfers = incident->world == info.world && has(Trait::CanReleaseWaiter) &&
                                 !cutOff.empty() && !cutOff.contains(info.self);
    if (!sparesTransfers || !isTransfer(call.op) || cutOff.contains(call.peer)) {
      return incident;
    }
    const auto isGone = [&](Rank rank) { return rank == info.self || cutOff.contains(rank); };
    if (call.peer == kNoRank && std::ranges::all_of(info.globalRanks, isGone)) {
      return incident;
    }
  }
  return nullptr;
}

Rank Lane::globalRank(int64_t groupRank) const {
  const bool known = groupRank >= 0 && static_cast<size_t>(groupRank) < info.globalRanks.size();
  return known ? info.globalRanks[groupRank] : static_cast<Rank>(groupRank);
}

} // namespace watchdog
