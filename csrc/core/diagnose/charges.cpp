#include "core/diagnose/charges.h"

#include <algorithm>

#include "core/diagnose/pipelines.h"

namespace watchdog {
namespace {

DelaysByRank allDelaysOf(const Timelines& timelines, const Arrivals& arrivals, Interval span) {
  DelaysByRank delays;
  for (const auto& [rank, timeline] : timelines) {
    delays[rank] = delaysOf(rank, timeline, arrivals, span);
  }
  return delays;
}

class Charger {
 public:
  explicit Charger(const Timelines& timelines)
      : timelines_(timelines),
        span_(commonSpanOf(timelines)),
        arrivals_(timelines),
        delays_(allDelaysOf(timelines, arrivals_, span_)),
        pipelines_(delays_, span_) {}

  Charges run() {
    for (const auto& [rank, timeline] : timelines_) {
      chargeDelaysOf(rank);
      for (size_t at = 0; at < timeline.calls.size(); ++at) {
        compareWithLast(rank, at);
      }
    }
    Charges charges{.span = span_, .ranks = timelines_.size()};
    for (auto& [rank, account] : accounts_) {
      passOn(rank, charges);
      Charge& charge = charges.byRank[rank];
      charge.direct = account.total * (1 - account.heldUpShare());
      charge.directOnGpu = account.onGpu * (1 - account.heldUpShare());
      charge.comparisons = std::move(account.comparisons);
    }
    constexpr double kMostInOneWait = 0.6;
    charges.recurs = inLongestDelays_ < kMostInOneWait * total_;
    return charges;
  }

 private:
  // An Account sums the time that others waited for one rank, even if that rank was held up too.
  struct Account {
    TimeByRank lost;
    double total = 0;
    double onGpu = 0;
    std::vector<ComparedStretch> comparisons;
    TimeByRank heldUpBy; // The rank itself waited for these ranks, in calls without its waiters.
    // The rank spent this much longer than its waiters in calls that they do not share.
    double heldUp = 0;

    double heldUpShare() const {
      return total > 0 && !heldUpBy.empty() ? std::clamp(heldUp / total, 0.0, 1.0) : 0;
    }
  };

  void charge(Rank late, Rank waiter, double lost, bool isOnGpu) {
    Account& account = accounts_[late];
    account.lost[waiter] += lost;
    account.total += lost;
    account.onGpu += isOnGpu ? lost : 0;
    total_ += lost;
  }

  void chargeDelaysOf(Rank rank) {
    double longest = 0;
    bool isOnGpu = false;
    for (const Delay& delay : delays_.at(rank)) {
      isOnGpu = isOnGpu || delay.isOnGpu;
      if (!pipelines_.joins(rank, delay.late)) {
        charge(delay.late, rank, delay.lost, delay.isOnGpu);
        longest = std::max(longest, delay.lost);
      }
    }
    inLongestDelays_ += longest;
    if (const auto [busiest, lost] = pipelines_.imbalanceOf(rank); busiest != kNoRank) {
      charge(busiest, rank, lost, isOnGpu);
      accounts_[busiest].comparisons.push_back({span_, rank, span_, true});
    }
  }

  // Returns whom the rank waited for within `interval`, in calls that `other` has no part in.
  TimeByRank waitsApartFrom(Rank other, Rank rank, Interval interval) const {
    TimeByRank waits;
    const std::vector<Delay>& own = delays_.at(rank);
    for (auto delay = std::ranges::lower_bound(own, interval.from, {}, &Delay::from);
         delay != own.end() && delay->from < interval.until; ++delay) {
      if (arrivals_.counterpart(rank, *delay->call, other) == nullptr) {
        const bool isScheduled = pipelines_.joins(rank, delay->late);
        waits[isScheduled ? pipelines_.imbalanceOf(rank).busiest : delay->late] += delay->lost;
      }
    }
    return waits;
  }

  // Returns the waiter's and the late rank's records of the last call that they shared before the
  // waiter's call with index `at`.
  std::pair<const TimedCall*, const TimedCall*> sharedBefore(
      Rank waiter, size_t at, Rank late) const {
    const std::vector<TimedCall>& calls = timelines_.at(waiter).calls;
    while (at-- > 0) {
      const TimedCall* theirs = arrivals_.counterpart(waiter, calls[at], late);
      if (theirs != nullptr && calls[at].thread == timelines_.at(waiter).thread) {
        return {&calls[at], theirs};
      }
    }
    return {};
  }

  void compareWithLast(Rank waiter, size_t at) {
    const Timeline& own = timelines_.at(waiter);
    const TimedCall& call = own.calls[at];
    const auto* last = call.ended != kNotYet ? arrivals_.lastFor(waiter, call) : nullptr;
    if (last == nullptr || call.thread != own.thread || pipelines_.joins(waiter, last->rank)) {
      return;
    }
    const auto [ownBefore, lateBefore] = sharedBefore(waiter, at, last->rank);
    const auto arrival = [&](const Timeline& timeline, const TimedCall* before) {
      return before != nullptr ? timeline.arrivalAt(*before) : span_.from;
    };
    Account& account = accounts_[last->rank];
    const Interval ofLate{arrival(timelines_.at(last->rank), lateBefore), last->at};
    for (const auto& [rank, lost] : waitsApartFrom(waiter, last->rank, ofLate)) {
      account.heldUpBy[rank] += lost;
      account.heldUp += lost;
    }
    account.heldUp -=
        sumOf(waitsApartFrom(last->rank, waiter, {arrival(own, ownBefore), own.arrivalAt(call)}));
    const auto issued = [&](const TimedCall* before) {
      return before != nullptr ? before->issued : span_.from;
    };
    // A host that issued this call before its GPU had ended the previous one was not late.
    const bool wasAhead = own.groupOf(call).isOnGpu && lateBefore != nullptr &&
                          last->call->issued + kPollGap < lateBefore->ended;
    if (!wasAhead) {
      account.comparisons.push_back(
          {{issued(lateBefore), last->call->issued}, waiter, {issued(ownBefore), call.issued}});
    }
  }

  // Divides the time that others waited for `first` between it and the ranks that held it up.
  void passOn(Rank first, Charges& charges) const {
    constexpr int kLongestChain = 8;
    double left = 1;
    auto link = accounts_.find(first);
    for (int links = 0; link != accounts_.end() && links < kLongestChain; ++links) {
      const double passed = link->second.heldUpShare();
      for (const auto& [waiter, lost] : accounts_.at(first).lost) {
        charges.byRank[link->first].lost[waiter] += lost * left * (1 - passed);
      }
      left *= passed;
      link = left > 0 ? accounts_.find(largestOf(link->second.heldUpBy).first) : accounts_.end();
    }
  }

  const Timelines& timelines_;
  const Interval span_;
  const Arrivals arrivals_;
  const DelaysByRank delays_;
  const Pipelines pipelines_;
  std::map<Rank, Account> accounts_;
  double total_ = 0;
  double inLongestDelays_ = 0;
};

} // namespace

Charges chargeWaits(const Timelines& timelines) {
  return Charger(timelines).run();
}

// Averages the lost time over the waiters, but over at least half of the ranks, as a few that wait
// cost the job little. The average is over at most all but one, as one rank is always the late one.
double Charges::costOf(const TimeByRank& lost) const {
  const TimeByRank main = mainRanksOf(lost);
  const auto all = static_cast<double>(ranks);
  const double waiters = std::max(std::min(static_cast<double>(main.size()), all - 1), all / 2);
  return main.empty() ? 0 : sumOf(main) / waiters / span.length();
}

double Charges::cost() const {
  TimeByRank all;
  for (const auto& [late, charge] : byRank) {
    for (const auto& [waiter, lost] : charge.lost) {
      all[waiter] += lost;
    }
  }
  return costOf(all);
}

TimeByRank mainRanksOf(TimeByRank times) {
  const double largest = times.empty() ? 0 : largestOf(times).second;
  std::erase_if(times, [&](const auto& each) { return largest <= 0 || each.second < largest / 4; });
  return times;
}

std::pair<Rank, double> largestOf(const TimeByRank& times) {
  return *std::ranges::max_element(times, {}, &TimeByRank::value_type::second);
}

double sumOf(const TimeByRank& times) {
  double sum = 0;
  for (const auto& [rank, time] : times) {
    sum += time;
  }
  return sum;
}

} // namespace watchdog
