#pragma once

#include <deque>
#include <mutex>
#include <span>
#include <vector>

#include "core/model/call.h"

namespace watchdog {

// The splits of a lane's all_to_all calls. Checking that they are transposes would take a whole
// matrix, so each rank adds w(from, to) * bytes for what it sends and takes the same away for what
// it receives: over all members that balance is 0 exactly when the splits agree.
class Splits {
 public:
  Splits(const std::vector<Rank>& globalRanks, Rank self);

  // Sizes are in bytes, by rank within the group.
  uint64_t balance(std::span<const int64_t> send, std::span<const int64_t> recv) const;

  // The latest few are kept whole, for the message.
  void remember(uint64_t slot, std::vector<int64_t> send, std::vector<int64_t> recv);
  void fill(Call& call) const;

 private:
  struct Kept {
    uint64_t slot = 0;
    std::vector<int64_t> send;
    std::vector<int64_t> recv;
  };

  const std::vector<Rank>& globalRanks_;
  Rank self_;
  mutable std::mutex mutex_; // a leaf, which a caller only tries
  std::deque<Kept> kept_;
};

} // namespace watchdog
