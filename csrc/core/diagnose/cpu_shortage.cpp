#include "core/diagnose/cpu_shortage.h"

#include <algorithm>
#include <cmath>

namespace watchdog {
namespace {

// Returns how many times longer a thread's work takes than it would with a CPU of its own.
double stretchOf(double ran, double starved) {
  return 1 + (starved / std::max(ran, 1.0));
}

double stretchOf(const Timeline& timeline) {
  return stretchOf(static_cast<double>(timeline.ran), static_cast<double>(timeline.starved));
}

double lowerMedianOf(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : values[(values.size() - 1) / 2];
}

} // namespace

CpuShortage::CpuShortage(const Job& job, const Timelines& timelines)
    : job_(job), timelines_(timelines) {
  std::vector<double> ran;
  std::vector<double> stretches;
  for (const auto& [rank, timeline] : timelines) {
    ran.push_back(static_cast<double>(timeline.ran));
    stretches.push_back(stretchOf(timeline));
  }
  usualRan_ = lowerMedianOf(ran);
  usualStretch_ = lowerMedianOf(stretches);
}

// A rank's stretch is the factor by which waiting for a CPU slows it. The more all ranks wait, the
// more they differ by chance, so the median stretch is squared. Ranks that outnumber their host's
// CPUs also share them unevenly.
bool CpuShortage::singlesOut(Rank rank) const {
  const Timeline& own = timelines_.at(rank);
  const auto isNeighbour = [&](const Member& each) {
    return each.identity.host == job_[rank].identity.host;
  };
  const auto neighbours = static_cast<double>(std::ranges::count_if(job_.members, isNeighbour));
  const double ranksPerCpu = std::ceil(neighbours / std::max(own.cpus, 1U));
  return static_cast<double>(own.ran) <= 1.5 * usualRan_ &&
         stretchOf(own) >= std::max(1.5 * usualStretch_ * usualStretch_, 1.25 * ranksPerCpu);
}

double CpuShortage::meanOf(const RankSet& ranks, Micros Timeline::* time) const {
  double sum = 0;
  for (const Rank rank : ranks.list()) {
    sum += static_cast<double>(timelines_.at(rank).*time);
  }
  return sum / static_cast<double>(ranks.size());
}

// Any one rank's wait for a CPU holds up all, so a small share of the lost time is enough.
bool CpuShortage::couldCost(const RankSet& ranks, double lost) const {
  return meanOf(ranks, &Timeline::starved) >= lost / 8;
}

bool CpuShortage::computesLonger(
    const RankSet& late, const RankSet& waiters, double factor, double lost) const {
  const double own = meanOf(late, &Timeline::ran);
  const double theirs = meanOf(waiters, &Timeline::ran);
  return own >= factor * theirs &&
         (own - theirs) * stretchOf(own, meanOf(late, &Timeline::starved)) >= lost / 2;
}

} // namespace watchdog
