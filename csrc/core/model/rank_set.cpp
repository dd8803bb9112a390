#include "core/model/rank_set.h"

#include <algorithm>

#include "core/base/hash.h"
#include "core/base/text.h"

namespace watchdog {

RankSet::RankSet(std::vector<Rank> ranks) {
  // A call can name any number as its peer, and the coordinator rejects a set with an invalid rank.
  std::erase_if(ranks, [](Rank rank) { return rank < 0 || rank >= kMaxRanks; });
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  for (size_t at = 0; at < ranks.size();) {
    Run run{.first = ranks[at]};
    const Rank stride = at + 1 < ranks.size() ? ranks[at + 1] - ranks[at] : 1;
    size_t end = at + 1;
    while (end < ranks.size() && ranks[end] - ranks[end - 1] == stride) {
      ++end;
    }
    // Two ranks that are not adjacent form no run, as the second may begin a range, as in 0, 5-7.
    if (stride == 1 || end - at > 2) {
      run.stride = stride;
      run.count = static_cast<Rank>(end - at);
    }
    runs_.push_back(run);
    at += run.count;
  }
}

RankSet RankSet::upTo(Rank count) {
  RankSet all;
  if (count > 0) {
    all.runs_.push_back({.count = count});
  }
  return all;
}

bool RankSet::contains(Rank rank) const {
  const auto run =
      std::ranges::partition_point(runs_, [&](const Run& each) { return each.last() < rank; });
  return run != runs_.end() && rank >= run->first && (rank - run->first) % run->stride == 0;
}

size_t RankSet::size() const {
  size_t total = 0;
  for (const Run& run : runs_) {
    total += run.count;
  }
  return total;
}

std::vector<Rank> RankSet::list() const {
  std::vector<Rank> ranks;
  ranks.reserve(size());
  for (const Run& run : runs_) {
    for (Rank step = 0; step < run.count; ++step) {
      ranks.push_back(run.first + (step * run.stride));
    }
  }
  return ranks;
}

uint64_t RankSet::hash() const {
  uint64_t sum = 0;
  for (const Run& run : runs_) {
    sum = mix(mix(mix(sum, run.first), run.stride), run.count);
  }
  return sum;
}

std::string RankSet::describe(size_t mostRuns) const {
  std::vector<std::string> parts;
  size_t shown = 0;
  for (size_t at = 0; at < std::min(runs_.size(), mostRuns); ++at) {
    const Run& run = runs_[at];
    shown += run.count;
    if (run.count == 1) {
      parts.push_back(cat(run.first));
    } else if (run.stride == 1) {
      parts.push_back(cat(run.first, '-', run.last()));
    } else {
      parts.push_back(cat(
          run.first, ", ", run.first + run.stride, run.count > 3 ? ", ..., " : ", ", run.last()));
    }
  }
  const size_t total = size();
  if (total == 0) {
    return "no rank";
  }
  const std::string more = shown < total ? cat(" and ", total - shown, " more") : "";
  return cat(total == 1 ? "rank " : "ranks ", join(parts, ", "), more);
}

bool RankSet::isValid() const {
  int64_t previous = -1;
  for (const Run& run : runs_) {
    if (run.first <= previous || run.stride < 1 || run.count < 1 || run.last() >= kMaxRanks) {
      return false;
    }
    previous = run.last();
  }
  return true;
}

} // namespace watchdog
