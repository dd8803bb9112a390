#pragma once

#include "core/diagnose/delays.h"

namespace watchdog {

using DelaysByRank = std::map<Rank, std::vector<Delay>>;

// Ranks that keep waiting for each other's sends and receives form a pipeline. Its schedule makes
// every stage wait, so only the time that a stage waits longer than the busiest one is lost.
class Pipelines {
 public:
  struct Imbalance {
    Rank busiest = kNoRank; // This is the busiest stage, or kNoRank if no time is lost to it.
    double lost = 0;
  };

  Pipelines(const DelaysByRank& delays, Interval span);

  bool joins(Rank one, Rank other) const {
    return pipelineOf_.at(one) == pipelineOf_.at(other);
  }
  const Imbalance& imbalanceOf(Rank rank) const {
    return imbalances_.at(rank);
  }

 private:
  void join(Rank one, Rank other);
  Imbalance compare(Rank rank, Rank busiest, const DelaysByRank& delays, Interval span) const;

  std::map<Rank, Rank> pipelineOf_; // Each rank maps to one rank that stands for its pipeline.
  std::map<Rank, Imbalance> imbalances_;
};

} // namespace watchdog
