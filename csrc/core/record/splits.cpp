#include "core/record/splits.h"

#include <algorithm>
#include <map>

#include "core/base/hash.h"

namespace watchdog {
namespace {

constexpr size_t kMostSizesKept = 8192;

uint64_t weight(Rank from, Rank to) {
  return mix(static_cast<uint64_t>(from) << 32U, to) | 1U;
}

} // namespace

Splits::Splits(const std::vector<Rank>& globalRanks, Rank self)
    : globalRanks_(globalRanks), self_(self) {}

uint64_t Splits::balance(std::span<const int64_t> send, std::span<const int64_t> recv) const {
  uint64_t sum = 0;
  for (size_t at = 0; at < std::min({globalRanks_.size(), send.size(), recv.size()}); ++at) {
    sum += weight(self_, globalRanks_[at]) * static_cast<uint64_t>(send[at]);
    sum -= weight(globalRanks_[at], self_) * static_cast<uint64_t>(recv[at]);
  }
  return sum;
}

void Splits::remember(uint64_t slot, std::vector<int64_t> send, std::vector<int64_t> recv) {
  // Never waits for the monitor: without this entry a message merely lacks the sizes.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || send.size() != globalRanks_.size() || recv.size() != globalRanks_.size()) {
    return;
  }
  if (kept_.size() > std::min<size_t>(kMostSizesKept / (send.size() + 1), 512)) {
    kept_.pop_front();
  }
  kept_.push_back({slot, std::move(send), std::move(recv)});
}

void Splits::fill(Call& call) const {
  const std::lock_guard lock(mutex_);
  const auto kept = std::find_if(
      kept_.rbegin(), kept_.rend(), [&](const Kept& each) { return each.slot == call.slot; });
  if (kept == kept_.rend()) {
    return;
  }
  std::map<Rank, size_t> inGlobalOrder;
  for (size_t at = 0; at < globalRanks_.size(); ++at) {
    inGlobalOrder[globalRanks_[at]] = at;
  }
  for (const auto& [rank, at] : inGlobalOrder) {
    call.sendBytes.push_back(kept->send[at]);
    call.recvBytes.push_back(kept->recv[at]);
  }
}

} // namespace watchdog
