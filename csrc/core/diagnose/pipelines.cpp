#include "core/diagnose/pipelines.h"

#include <algorithm>

namespace watchdog {
namespace {

// A rank counts as a pipeline's stage if it waits this share of its time in sends and receives. A
// job that only sends a metric now and then stays below that.
constexpr double kLeastShareInTransfers = 0.02;

double lostWithin(const std::vector<Delay>& delays, Interval span) {
  double lost = 0;
  for (const Delay& delay : delays) {
    const Interval part{std::max(delay.from, span.from), std::min(delay.until, span.until)};
    lost += delay.lost * part.length() / delay.length();
  }
  return lost;
}

// Says whether the rank waits longer than the busiest stage in each third of the span. Random
// pauses also leave one stage the busiest overall, but not throughout.
bool holdsThroughout(
    const std::vector<Delay>& own, const std::vector<Delay>& busiest, Interval span, double gap) {
  constexpr int kParts = 3;
  const Micros length = (span.until - span.from) / kParts;
  for (int at = 0; at < kParts; ++at) {
    const Interval part{span.from + (at * length), span.from + ((at + 1) * length)};
    if (lostWithin(own, part) - lostWithin(busiest, part) < gap / kParts / 2) {
      return false;
    }
  }
  return true;
}

} // namespace

Pipelines::Pipelines(const DelaysByRank& delays, Interval span) {
  for (const auto& [rank, own] : delays) {
    pipelineOf_[rank] = rank;
  }
  TimeByRank idle;
  for (const auto& [rank, own] : delays) {
    idle[rank] = lostWithin(own, span);
    TimeByRank peers;
    double inTransfers = 0;
    for (const Delay& delay : own) {
      if (isTransfer(delay.call->signature.op)) {
        peers[delay.late] += delay.lost;
        inTransfers += delay.lost;
      }
    }
    for (const auto& [peer, lost] : peers) {
      join(rank, inTransfers >= kLeastShareInTransfers * span.length() ? peer : rank);
    }
  }
  std::map<Rank, Rank> busiest;
  for (const auto& [rank, pipeline] : pipelineOf_) {
    Rank& known = busiest.try_emplace(pipeline, rank).first->second;
    known = idle[rank] < idle[known] ? rank : known;
  }
  for (const auto& [rank, pipeline] : pipelineOf_) {
    imbalances_[rank] = compare(rank, busiest[pipeline], delays, span);
  }
}

void Pipelines::join(Rank one, Rank other) {
  const Rank kept = pipelineOf_.at(one);
  const Rank merged = pipelineOf_.at(other);
  for (auto& [rank, pipeline] : pipelineOf_) {
    pipeline = pipeline == merged ? kept : pipeline;
  }
}

Pipelines::Imbalance Pipelines::compare(
    Rank rank, Rank busiest, const DelaysByRank& delays, Interval span) const {
  const std::vector<Delay>& own = delays.at(rank);
  double scheduled = 0;
  double longest = 0;
  for (const Delay& delay : own) {
    scheduled += joins(rank, delay.late) ? delay.lost : 0;
    longest = std::max(longest, delay.lost);
  }
  const double gap = lostWithin(own, span) - lostWithin(delays.at(busiest), span);
  // The measured time may begin and end in the middle of a step, so a gap of two waits is chance.
  const bool isReal =
      scheduled > 0 && gap > 2 * longest && holdsThroughout(own, delays.at(busiest), span, gap);
  return isReal ? Imbalance{busiest, std::min(gap, scheduled)} : Imbalance{};
}

} // namespace watchdog
