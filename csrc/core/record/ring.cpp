#include "core/record/ring.h"

#include <sys/mman.h>

#include <bit>
#include <new>

namespace watchdog {
namespace {

constexpr unsigned kMarkBits = 16;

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

Ring::Ring() {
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

// A sequence lock. A reader that sees a new word also sees the cleared stamp, and gives up.
uint64_t Ring::append(const Record& record) {
  const uint64_t index = newest_.load(std::memory_order_relaxed) + 1;
  Entry& entry = entries_[index % kCapacity];
  const auto words = std::bit_cast<std::array<uint64_t, kWords>>(record);
  __atomic_store_n(&entry.stamp, 0, __ATOMIC_RELAXED);
  for (size_t at = 0; at < kWords; ++at) {
    __atomic_store_n(&entry.words[at], words[at], __ATOMIC_RELEASE);
  }
  __atomic_store_n(&entry.stamp, (index << kMarkBits) | record.marks, __ATOMIC_RELEASE);
  newest_.store(index, std::memory_order_release);
  __builtin_prefetch(&entries_[(index + 2) % kCapacity], 1);
  return index;
}

void Ring::mark(uint64_t index, uint16_t marks) {
  uint64_t* stamp = &entries_[index % kCapacity].stamp;
  uint64_t seen = __atomic_load_n(stamp, __ATOMIC_RELAXED);
  while (seen >> kMarkBits == index &&
         !__atomic_compare_exchange_n(
             stamp, &seen, seen | marks, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
  }
}

std::optional<Record> Ring::read(uint64_t index) const {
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
