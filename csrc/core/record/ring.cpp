#include "core/record/ring.h"

#include <sys/mman.h>

#include <bit>
#include <cstring>
#include <new>

namespace watchdog {
namespace {

constexpr unsigned kMarkBits = 16;

void keepFirst(Micros* time, Micros now) {
  if (__atomic_load_n(time, __ATOMIC_RELAXED) == 0) {
    __atomic_store_n(time, now, __ATOMIC_RELAXED);
  }
}

} // namespace

Call Record::call() const {
  Call call;
  call.slot = slot;
  call.seq = seq;
  call.signature = signature;
  call.site = site;
  call.subject = static_cast<SubjectId>(subject);
  call.thread = thread;
  call.done = has(kDone);
  call.balance = balance;
  return call;
}

Ring::Ring(bool keepsBacklog) : keepsBacklog_(keepsBacklog) {
  void* pages = mmap(
      nullptr, kCapacity * sizeof(Entry), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
      0);
  if (pages == MAP_FAILED) {
    throw std::bad_alloc();
  }
  entries_ = static_cast<Entry*>(pages);
}

Ring::~Ring() {
  munmap(entries_, kCapacity * sizeof(Entry));
}

// No concurrent mark is lost: it either lands before the stamp is exchanged, or finds the stamp
// changed and waits for the lock, and then updates the backlog.
void Ring::moveToBacklog(Entry& entry) {
  const std::lock_guard lock(backlogMutex_);
  hasHadBacklog_ = true;
  const uint64_t stamp = __atomic_exchange_n(&entry.stamp, 0, __ATOMIC_SEQ_CST);
  auto record = std::bit_cast<Record>(entry.words);
  record.marks = static_cast<uint16_t>(stamp);
  if (record.isPending() && backlog_.size() < kMostBacklog) {
    backlog_.emplace_hint(backlog_.end(), stamp >> kMarkBits, record);
  }
}

// The stamp works as a sequence lock: a reader that sees any new word also sees the cleared stamp,
// and discards what it has read.
uint64_t Ring::append(const Record& record) {
  const uint64_t index = newest_.load(std::memory_order_relaxed) + 1;
  Entry& entry = entries_[index % kCapacity];
  if (const uint64_t old = __atomic_load_n(&entry.stamp, __ATOMIC_RELAXED);
      (old & (kDone | kVoid)) == 0 && old != 0 && keepsBacklog_) [[unlikely]] {
    moveToBacklog(entry);
  }
  __atomic_store_n(&entry.stamp, 0, __ATOMIC_RELAXED);
#pragma GCC unroll 16
  for (size_t at = 0; at < kWords; ++at) {
    uint64_t word = 0;
    std::memcpy(&word, reinterpret_cast<const char*>(&record) + (at * sizeof word), sizeof word);
    __atomic_store_n(&entry.words[at], word, __ATOMIC_RELEASE);
  }
  __atomic_store_n(&entry.beganAt, 0, __ATOMIC_RELEASE);
  __atomic_store_n(&entry.endedAt, 0, __ATOMIC_RELEASE);
  __atomic_store_n(&entry.stamp, (index << kMarkBits) | record.marks, __ATOMIC_RELEASE);
  newest_.store(index, std::memory_order_release);
  __builtin_prefetch(&entries_[(index + 2) % kCapacity], 1);
  return index;
}

void Ring::mark(uint64_t index, uint16_t marks, Micros now) {
  Entry& entry = entries_[index % kCapacity];
  uint64_t* stamp = &entry.stamp;
  uint64_t seen = __atomic_load_n(stamp, __ATOMIC_ACQUIRE);
  if (now != 0 && seen >> kMarkBits == index) {
    keepFirst((marks & kDone) != 0 ? &entry.endedAt : &entry.beganAt, now);
  }
  while (seen >> kMarkBits == index &&
         !__atomic_compare_exchange_n(
             stamp, &seen, seen | marks, true, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
  }
  if (seen >> kMarkBits != index && hasHadBacklog_) [[unlikely]] {
    markInBacklog(index, marks);
  }
}

void Ring::markInBacklog(uint64_t index, uint16_t marks) {
  const std::lock_guard lock(backlogMutex_);
  if (const auto kept = backlog_.find(index); kept != backlog_.end()) {
    kept->second.marks |= marks;
    if (!kept->second.isPending()) {
      backlog_.erase(kept);
    }
  }
}

bool Ring::isPending(uint64_t index) const {
  const uint64_t stamp = __atomic_load_n(&entries_[index % kCapacity].stamp, __ATOMIC_ACQUIRE);
  if (index != 0 && stamp >> kMarkBits == index) [[likely]] {
    return (stamp & (kDone | kVoid)) == 0;
  }
  const auto record = read(index);
  return record && record->isPending();
}

std::optional<Record> Ring::read(uint64_t index) const {
  if (auto record = readInPlace(index); record || !hasHadBacklog_) {
    return record;
  }
  const std::lock_guard lock(backlogMutex_);
  const auto kept = backlog_.find(index);
  return kept != backlog_.end() ? std::optional(kept->second) : std::nullopt;
}

std::optional<TimedRecord> Ring::readTimed(uint64_t index) const {
  // The times are read first: if the record is still there afterwards, they were this call's.
  const Entry& entry = entries_[index % kCapacity];
  const Micros endedAt = __atomic_load_n(&entry.endedAt, __ATOMIC_ACQUIRE);
  const Micros beganAt = __atomic_load_n(&entry.beganAt, __ATOMIC_ACQUIRE);
  const auto record = readInPlace(index);
  return record ? std::optional(TimedRecord{*record, 0, beganAt, endedAt}) : std::nullopt;
}

uint64_t Ring::nextPending(uint64_t from) const {
  // oldest() is read first, so that a call which moves to the backlog meanwhile is still found.
  const uint64_t inPlace = oldest();
  if (from < inPlace && hasHadBacklog_) {
    const std::lock_guard lock(backlogMutex_);
    if (const auto kept = backlog_.lower_bound(from); kept != backlog_.end()) {
      return kept->first;
    }
  }
  for (uint64_t index = std::max(from, inPlace); index <= newest(); ++index) {
    if (isPending(index)) {
      return index;
    }
  }
  return 0;
}

bool Ring::hasBacklog() const {
  const std::lock_guard lock(backlogMutex_);
  return !backlog_.empty();
}

std::vector<uint64_t> Ring::backlogIn(uint64_t firstSlot, uint64_t lastSlot) const {
  std::vector<uint64_t> indexes;
  const std::lock_guard lock(backlogMutex_);
  for (auto kept = backlog_.begin(); kept != backlog_.end() && kept->second.slot <= lastSlot;
       ++kept) {
    if (kept->second.slot >= firstSlot) {
      indexes.push_back(kept->first);
    }
  }
  return indexes;
}

std::optional<Record> Ring::readInPlace(uint64_t index) const {
  const Entry& entry = entries_[index % kCapacity];
  if (index == 0 || __atomic_load_n(&entry.stamp, __ATOMIC_ACQUIRE) >> kMarkBits != index) {
    return std::nullopt;
  }
  std::array<uint64_t, kWords> words{};
  for (size_t at = 0; at < kWords; ++at) {
    words[at] = __atomic_load_n(&entry.words[at], __ATOMIC_ACQUIRE);
  }
  const uint64_t stamp = __atomic_load_n(&entry.stamp, __ATOMIC_ACQUIRE);
  if (stamp >> kMarkBits != index) {
    return std::nullopt;
  }
  auto record = std::bit_cast<Record>(words);
  record.marks = static_cast<uint16_t>(stamp);
  return record;
}

} // namespace watchdog
