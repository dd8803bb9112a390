#include "core/coordinator/shared_pool.h"

namespace watchdog {
namespace {

size_t weightOf(std::string_view bytes, const SharedPool::Entry& entry) {
  constexpr size_t kOverhead = 64;
  return kOverhead + bytes.size() + entry.repeated;
}

} // namespace

const SharedPool::Entry* SharedPool::find(std::string_view bytes, const void* type) const {
  for (auto [each, end] = entries_.equal_range(bytes); each != end; ++each) {
    if (each->second.type == type) {
      return &each->second;
    }
  }
  return nullptr;
}

// Unused values are dropped whenever the pool has doubled, which keeps its size in proportion.
void SharedPool::add(std::string_view bytes, Entry entry) {
  constexpr size_t kLeastSwept = size_t{16} << 10U;
  if (weight_ > (2 * weightInUse_) + kLeastSwept) {
    std::erase_if(entries_, [](const auto& each) { return each.second.value.use_count() == 1; });
    weight_ = 0;
    for (const auto& [key, kept] : entries_) {
      weight_ += weightOf(key, kept);
    }
    weightInUse_ = weight_;
  }
  weight_ += weightOf(bytes, entry);
  entries_.emplace(bytes, std::move(entry));
}

} // namespace watchdog
