#include "core/diagnose/slowdowns.h"

#include <algorithm>
#include <cmath>

#include "core/base/text.h"
#include "core/diagnose/cpu_shortage.h"
#include "core/diagnose/sampled_places.h"

namespace watchdog {
namespace {

double timeOfRank(const TimeByRank& times, Rank rank) {
  const auto found = times.find(rank);
  return found != times.end() ? found->second : 0;
}

RankSet ranksWithTime(const TimeByRank& times) {
  std::vector<Rank> ranks;
  ranks.reserve(times.size());
  for (const auto& [rank, time] : times) {
    ranks.push_back(rank);
  }
  return RankSet(ranks);
}

bool shareARank(const RankSet& one, const RankSet& other) {
  return std::ranges::any_of(one.list(), [&](Rank rank) { return other.contains(rank); });
}

// A Candidate is a possible cause, with the waits that it explains.
struct Candidate {
  SlowCause cause = SlowCause::Code;
  SampledPlaces places;
  TimeByRank lost; // `lost` is keyed by the rank that waited, and `caused` by the late one.
  TimeByRank caused;
  Stack stack;

  double excessOf(Rank late) const {
    const auto own = [&](const SampledPlace& each) { return timeOfRank(each.excess, late); };
    return std::max(sumOver(places, own), 0.0);
  }
  double timeOf(Rank rank) const {
    return sumOver(places, [&](const SampledPlace& each) { return timeOfRank(each.time, rank); });
  }
  double shareOfExcess(RunState state) const {
    const auto inState = [&](const SampledPlace& each) {
      return each.excessByState.at(static_cast<size_t>(state));
    };
    const auto inAll = [](const SampledPlace& each) { return each.ofLate - each.ofWaiters; };
    return sumOver(places, inState) / std::max(sumOver(places, inAll), 1.0);
  }
  bool recurs() const {
    Micros firstEnd = kNotYet;
    Micros lastStart = -kNotYet;
    for (const SampledPlace* place : places) {
      firstEnd = std::min(firstEnd, place->firstEnd);
      lastStart = std::max(lastStart, place->lastStart);
    }
    return firstEnd <= lastStart;
  }
  // Finds the stack that accounts for most of the lateness. SlowCause::Code then keeps only the
  // places under that stack. Other causes, such as garbage collection, can occur at any line.
  void narrow() {
    auto [found, within] = narrowDown(places);
    stack = std::move(found);
    if (cause == SlowCause::Code) {
      places = std::move(within);
    }
  }
  void explain(Rank late, const Charge& charge, double share) {
    for (const auto& [waiter, time] : charge.lost) {
      lost[waiter] += share * time;
      caused[late] += share * time;
    }
  }
};

class SlowdownFinder {
 public:
  SlowdownFinder(const Job& job, const Timelines& timelines, const Charges& charges)
      : timelines_(timelines),
        charges_(charges),
        shortage_(job, timelines),
        places_(compareSamples(timelines, charges)) {}

  std::vector<Slowdown> run() {
    listCandidates();
    for (const auto& [late, charge] : charges_.byRank) {
      explain(late, charge);
    }
    std::vector<Slowdown> found;
    for (Candidate& candidate : candidates_) {
      const double cost = charges_.costOf(candidate.lost);
      if (cost >= kLeastSlowdown) {
        candidate.narrow();
        Slowdown slowdown = describe(candidate);
        if ((slowdown.isOfMachine() || candidate.recurs()) && !isLuck(candidate, slowdown, cost)) {
          found.push_back(std::move(slowdown));
        }
      }
    }
    std::ranges::stable_sort(found, std::greater(), &Slowdown::permille);
    return found;
  }

 private:
  SampledPlaces placesOf(Doing doing) const {
    SampledPlaces found;
    for (const SampledPlace& place : places_) {
      if (place.doing == doing) {
        found.push_back(&place);
      }
    }
    return found;
  }

  Candidate& candidateFor(SlowCause cause) {
    return *std::ranges::find(candidates_, cause, &Candidate::cause);
  }

  void listCandidates() {
    candidates_ = {
        {SlowCause::Loader, placesOf(Doing::Loader)},
        {SlowCause::Garbage, placesOf(Doing::Garbage)},
        {SlowCause::Compiler, placesOf(Doing::Compiler)},
        {SlowCause::Gpu, placesOf(Doing::Gpu)},
        {SlowCause::Cpu}};
    double direct = 0;
    for (const auto& [late, charge] : charges_.byRank) {
      direct += charge.direct;
    }
    // A piece of code is a cause of its own only if it is large enough to be reported alone.
    const double least = direct * kLeastSlowdown / charges_.cost();
    for (SampledPlaces& piece : splitByCode(placesOf(Doing::Code), least)) {
      candidates_.push_back({SlowCause::Code, std::move(piece)});
    }
  }

  // Shares the time that others waited for `late` out among the causes. Waits are timed exactly and
  // causes only sampled, so the causes are scaled to fit the waits, unless they fall far short.
  void explain(Rank late, const Charge& charge) {
    constexpr double kMostScaling = 1.5;
    if (charge.lost.empty()) {
      return;
    }
    double sampled = 0;
    for (const Candidate& candidate : candidates_) {
      sampled += candidate.excessOf(late);
    }
    const double onHost = sampled - candidateFor(SlowCause::Gpu).excessOf(late);
    if (shortage_.singlesOut(late) &&
        static_cast<double>(timelines_.at(late).starved) > largestOf(charge.lost).second / 2) {
      candidateFor(SlowCause::Cpu).explain(late, charge, 1);
    } else if (charge.directOnGpu > charge.direct / 2 && onHost < charge.direct / 2) {
      candidateFor(SlowCause::Gpu).explain(late, charge, 1);
    } else if (sampled > 0) {
      const double whole = std::max(sampled, charge.direct / kMostScaling);
      for (Candidate& candidate : candidates_) {
        candidate.explain(late, charge, candidate.excessOf(late) / whole);
      }
    }
  }

  // Returns the ranks that this cause makes late. A wait is blamed only on the last rank to arrive,
  // so this adds the ranks that are nearly as late for the same reason.
  RankSet lateRanksOf(const Candidate& candidate) const {
    TimeByRank late = mainRanksOf(candidate.caused);
    const double top = candidate.timeOf(largestOf(late).first);
    double least = top;
    for (const auto& [rank, timeline] : timelines_) {
      least = std::min(least, candidate.timeOf(rank));
    }
    for (const auto& [rank, timeline] : timelines_) {
      const bool isAlike = candidate.cause == SlowCause::Cpu
                               ? shortage_.singlesOut(rank)
                               : candidate.cause != SlowCause::Gpu && top > 1.5 * least &&
                                     candidate.timeOf(rank) - least >= (top - least) * 2 / 3;
      if (isAlike) {
        late.try_emplace(rank);
      }
    }
    return ranksWithTime(late);
  }

  Stack workersStackOf(const RankSet& ranks) const {
    std::vector<SampledPlace> seen;
    for (const Rank rank : ranks.list()) {
      for (const uint32_t place : timelines_.at(rank).workerPlaces) {
        seen.push_back({.stack = &timelines_.at(rank).stackAt(place), .ofLate = 1});
      }
    }
    SampledPlaces places(seen.size());
    std::ranges::transform(seen, places.begin(), [](const SampledPlace& each) { return &each; });
    return narrowDown(places).first;
  }

  Slowdown describe(const Candidate& candidate) const {
    const TimeByRank lost = mainRanksOf(candidate.lost);
    const double share = sumOf(lost) / static_cast<double>(lost.size()) / charges_.span.length();
    Slowdown slowdown{
        .cause = candidate.cause,
        .ranks = lateRanksOf(candidate),
        .waitingRanks = ranksWithTime(lost),
        .permille = static_cast<uint16_t>(std::lround(1000 * std::min(share, 1.0)))};
    if (candidate.cause == SlowCause::Loader) {
      slowdown.stack = workersStackOf(slowdown.ranks);
      slowdown.isInWorker = !slowdown.stack.empty();
    }
    if (!slowdown.isInWorker && !slowdown.isOfMachine()) {
      slowdown.stack = candidate.stack;
    }
    const Rank waiter = largestOf(lost).first;
    slowdown.isSharedWork =
        slowdown.ranks.contains(waiter)
            ? sumOver(candidate.places, &SampledPlace::ofWaiters) >
                  sumOver(candidate.places, &SampledPlace::ofLate) / 4
            : candidate.timeOf(waiter) > candidate.timeOf(largestOf(candidate.caused).first) / 10;
    return slowdown;
  }

  // Where ranks compete for CPUs, chance decides which is late, and at whatever line. Code that
  // needs a CPU then counts only if the late ranks have used more CPU time than their waiters.
  bool isLuck(const Candidate& candidate, const Slowdown& slowdown, double cost) const {
    const double lost = cost * charges_.span.length();
    const SlowCause cause = candidate.cause;
    // Ranks that all collect garbage or compile at one step differ by chance, as in any other code.
    const bool isPause =
        cause == SlowCause::Garbage || cause == SlowCause::Compiler ||
        (cause == SlowCause::Code && candidate.shareOfExcess(RunState::Asleep) > 0.5);
    if (cause == SlowCause::Cpu || !shortage_.couldCost(slowdown.ranks, lost) ||
        (isPause && !slowdown.isSharedWork)) {
      return false;
    }
    if (shareARank(slowdown.ranks, slowdown.waitingRanks)) {
      return true;
    }
    const auto computesLonger = [&](double factor) {
      return shortage_.computesLonger(slowdown.ranks, slowdown.waitingRanks, factor, lost);
    };
    // The same code takes somewhat more CPU time on a busier core, and its samples are noisy.
    if (cause == SlowCause::Code && slowdown.isSharedWork) {
      const bool sleepsAtALine = !slowdown.stack.empty() && slowdown.stack.front().line != 0 &&
                                 candidate.shareOfExcess(RunState::Asleep) > 0.75;
      return !sleepsAtALine && !computesLonger(1.5);
    }
    return cause != SlowCause::Gpu && candidate.shareOfExcess(RunState::Runnable) > 0.25 &&
           !computesLonger(1.25);
  }

  const Timelines& timelines_;
  const Charges& charges_;
  const CpuShortage shortage_;
  const std::vector<SampledPlace> places_;
  std::vector<Candidate> candidates_;
};

// Says whether one stack is the outer part of the other. Two measurements may trace the same
// slowdown to different depths.
bool isOnOnePath(const Stack& one, const Stack& other) {
  const auto agree = [](const Frame& left, const Frame& right) {
    return baseName(left.file) == baseName(right.file) && left.function == right.function &&
           (left.line == right.line || left.line == 0 || right.line == 0);
  };
  const auto [left, right] =
      std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend(), agree);
  return left == one.rend() || right == other.rend();
}

} // namespace

std::vector<Slowdown> findSlowdowns(
    const Job& job, const Timelines& timelines, const Charges& charges) {
  if (!charges.recurs || charges.cost() < kLeastSlowdown) {
    return {};
  }
  return SlowdownFinder(job, timelines, charges).run();
}

bool isSameCause(const Slowdown& one, const Slowdown& other) {
  if (one.cause != other.cause) {
    return false;
  }
  if (one.cause != SlowCause::Code) {
    return !one.isOfMachine() || shareARank(one.ranks, other.ranks);
  }
  return stackKey(one.stack) == stackKey(other.stack) ||
         (shareARank(one.ranks, other.ranks) && isOnOnePath(one.stack, other.stack));
}

} // namespace watchdog
