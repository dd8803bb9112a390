#include "core/coordinator/slowdowns.h"

#include <cmath>

#include "core/diagnose/follow_up.h"
#include "core/wording/slowdowns.h"

namespace watchdog {
namespace {

// Ranks that wait for this share of their time are examined. The share is a little below that of a
// reported slowdown, so that noise cannot hide one.
constexpr double kWorthALook = 0.8 * kLeastSlowdown;
// A new slowdown changes some rank's share of waiting by at least this much.
constexpr double kChangeOfShare = kLeastSlowdown / 2;
constexpr int64_t kMostSamples = 240;
constexpr int64_t kFewestSamples = 20;
constexpr size_t kMostExamined = 256;
// This many frames of sampled stacks take about 120 MB.
constexpr size_t kMostFrames = size_t{1} << 19U;
constexpr size_t kTimelinesPerCount = 8;

// In a large job only some ranks are examined: an even spread, the rank that waits least with its
// peers, and then the others that wait least, since a late rank waits little.
std::vector<Rank> ranksToExamine(const Roster& roster, const std::vector<double>& shares) {
  constexpr size_t kMostPeers = 16;
  std::vector<Rank> ranks = roster.activeRanks();
  if (ranks.size() <= kMostExamined) {
    return ranks;
  }
  std::set<Rank> chosen;
  const size_t stride = (2 * ranks.size() / kMostExamined) | 1U;
  for (size_t at = 0; at < ranks.size() && chosen.size() < kMostExamined / 2; at += stride) {
    chosen.insert(ranks[at]);
  }
  std::ranges::stable_sort(ranks, {}, [&](Rank rank) { return shares[rank]; });
  std::vector<Rank> wanted{ranks.front()};
  for (const LaneState& lane : roster.job()[ranks.front()].snapshot.lanes) {
    const std::vector<Rank> peers = lane.members.list();
    std::copy_n(peers.begin(), std::min(peers.size(), kMostPeers), std::back_inserter(wanted));
  }
  wanted.insert(wanted.end(), ranks.begin(), ranks.end());
  for (auto rank = wanted.begin(); rank != wanted.end() && chosen.size() < kMostExamined; ++rank) {
    chosen.insert(*rank);
  }
  return {chosen.begin(), chosen.end()};
}

// A stack that several ranks have sampled is stored once, and so counts once.
size_t storedFrames(const Timelines& timelines) {
  std::unordered_set<const Stack*> stacks;
  size_t frames = 0;
  for (const auto& [rank, timeline] : timelines) {
    for (const SharedList<Frame>& place : timeline.places) {
      frames += stacks.insert(&*place).second ? place.size() : 0;
    }
  }
  return frames;
}

// Stops awaiting timelines from all but the few ranks that wait least. The late rank is likely
// among those, and cannot be blamed without its timeline.
void keepLikeliestLate(
    std::vector<Rank> examined,
    const std::vector<double>& shares,
    std::unordered_set<Rank>& awaited) {
  constexpr size_t kMostKept = 8;
  std::ranges::stable_sort(examined, {}, [&](Rank rank) { return shares[rank]; });
  for (size_t at = kMostKept; at < examined.size(); ++at) {
    awaited.erase(examined[at]);
  }
}

} // namespace

Millis Slowdowns::warnAfter() const {
  return roster_.job()[roster_.self().rank].snapshot.warnAfter;
}

Millis Slowdowns::period() const {
  return slowdownPeriodOf(warnAfter(), roster_.worldSize());
}

void Slowdowns::tick(Millis now) {
  const Job& job = roster_.job();
  // Only a process's main communicator is examined. In others, as between replicas, ranks wait for
  // each other on purpose.
  if (roster_.worldSize() < 2 || !job[roster_.self().rank].snapshot.isHome) {
    return;
  }
  if (now - turnedAt_ >= kWaitShareWindow) {
    turnedAt_ = now;
    std::swap(older_, newer_);
    newer_.restart(job);
  }
  if (state_ != State::Idle) {
    roster_.dropDisconnected(awaited_);
    if (awaited_.empty() || now >= deadline_) {
      conclude(now);
    }
  } else if (now - checkedAt_ >= period()) {
    checkShares(now);
  }
}

void Slowdowns::checkShares(Millis now) {
  const Job& job = roster_.job();
  std::vector<double> shares(job.size());
  examinedShares_.resize(shares.size());
  bool waits = false;
  bool hasChanged = false;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    shares[rank] = sinceCheck_.shareOf(job, rank).value_or(0);
    waits = waits || shares[rank] >= kWorthALook;
    hasChanged = hasChanged || std::abs(shares[rank] - examinedShares_[rank]) >= kChangeOfShare;
  }
  sinceCheck_.restart(job);
  checkedAt_ = now;
  waitedAt_ = waits ? now : waitedAt_;
  if (now - waitedAt_ > lookBack_) {
    current_.clear();
    examinations_ = {};
  }
  if (!waits || !(hasChanged || examinations_.isDue(now))) {
    return;
  }
  examinations_ = hasChanged ? Backoff() : examinations_;
  examinations_.postpone(now, {period(), kMostSlowdownPeriods * period()});
  examined_ = ranksToExamine(roster_, shares);
  examinedShares_ = std::move(shares);
  askForTimes(period(), now);
}

void Slowdowns::askForTimes(Millis lookBack, Millis now) {
  state_ = State::Timing;
  lookBack_ = lookBack;
  const Micros until = steadyMicros();
  ask({.from = until - (lookBack * kMicrosPerMilli), .until = until}, {}, now);
}

// Asks the ranks to sample their stacks for the next 1.5 times `lookBack_`. If their timelines hold
// less than that, only the end is sampled, since a sample is of no use without its calls.
void Slowdowns::askForSamples(const Timelines& timed, Interval covered, Millis now) {
  state_ = State::Sampling;
  slowSince_ = current_.empty() ? now : slowSince_;
  const Millis time = lookBack_ * 3 / 2;
  const Micros held = covered.until - covered.from;
  const Micros length = held < lookBack_ * kMicrosPerMilli * 9 / 10 ? held : time * kMicrosPerMilli;
  const Micros until = steadyMicros() + (time * kMicrosPerMilli);
  const Micros gap = std::max(length / kMostSamples, kShortestSampleGapMicros);
  ask({.from = until - length, .until = until, .sampleGap = gap}, timed, now + time);
}

// Sends the request to the examined ranks, whose answers are due at `deadline`. Each rank samples
// the thread that its earlier timeline in `timed` names.
void Slowdowns::ask(TimelineRequest request, const Timelines& timed, Millis deadline) {
  request.id = ++request_;
  request.mostCalls = mostTimedCallsOf(static_cast<Rank>(examined_.size()));
  awaited_ = {examined_.begin(), examined_.end()};
  deadline_ = deadline + (2 * answerTimeOf(roster_.worldSize()));
  for (const Rank rank : examined_) {
    const auto earlier = timed.find(rank);
    request.thread = earlier != timed.end() ? earlier->second.thread : 0;
    roster_.send(rank, request);
  }
}

void Slowdowns::onTimeline(Rank rank, Timeline timeline) {
  if (state_ != State::Idle && timeline.request == request_ && awaited_.erase(rank) > 0) {
    timelines_[rank] = std::move(timeline);
    // Deep stacks that all differ could take gigabytes, so few more timelines are then taken.
    if (timelines_.size() % kTimelinesPerCount == 0 && storedFrames(timelines_) > kMostFrames) {
      keepLikeliestLate(examined_, examinedShares_, awaited_);
    }
  }
}

void Slowdowns::conclude(Millis now) {
  const Timelines timelines = std::exchange(timelines_, {});
  const State finished = std::exchange(state_, State::Idle);
  if (timelines.size() < 2 ||
      commonSpanOf(timelines).length() < kFewestSamples * kShortestSampleGapMicros) {
    return;
  }
  const Charges charges = chargeWaits(timelines);
  if (charges.cost() < kWorthALook) {
    current_.clear();
  } else if (finished == State::Sampling) {
    onSampled(timelines, charges, now);
  } else if (isExplained(charges, now)) {
    return;
  } else if (charges.recurs) {
    askForSamples(timelines, charges.span, now);
  } else if (lookBack_ < kMostSlowdownPeriods * period()) {
    // No wait recurred, perhaps because the steps are long, so we look twice as far back.
    askForTimes(2 * lookBack_, now);
  }
}

// Returns whether the known slowdowns still account for the waiting. If so, the ranks are spared
// another sampling of their stacks, which is the costly step.
bool Slowdowns::isExplained(const Charges& charges, Millis now) const {
  const auto isKnown = [&](const auto& charged) {
    const auto namesIt = [&](const Slowdown& each) { return each.ranks.contains(charged.first); };
    return std::ranges::any_of(current_, namesIt) ||
           charges.costOf(charged.second.lost) < kChangeOfShare;
  };
  return !current_.empty() && now - sampledAt_ < kMostSlowdownPeriods * period() &&
         std::abs(charges.cost() - sampledCost_) < kChangeOfShare &&
         std::ranges::all_of(charges.byRank, isKnown);
}

void Slowdowns::onSampled(const Timelines& timelines, const Charges& charges, Millis now) {
  const Job& job = roster_.job();
  sampledAt_ = now;
  sampledCost_ = charges.cost();
  current_ = findSlowdowns(job, timelines, charges);
  for (Slowdown& slowdown : current_) {
    slowdown.text = describeSlowdown(job, slowdown, timelines.size());
    const auto isIt = [&](const Slowdown& each) { return isSameCause(each, slowdown); };
    if (now - slowSince_ >= warnAfter() / 2 && std::ranges::none_of(told_, isIt)) {
      noteTold({slowdown});
      succession_.tell({.slowdownsTold = {slowdown}});
      unannounced_.push_back(slowdown);
    }
  }
}

void Slowdowns::noteTold(const std::vector<Slowdown>& slowdowns) {
  constexpr size_t kMostRemembered = 256;
  told_.insert(told_.begin(), slowdowns.begin(), slowdowns.end());
  told_.resize(std::min(told_.size(), kMostRemembered));
}

void Slowdowns::addTo(Inquiry& inquiry) const {
  for (const Slowdown& slowdown : unannounced_) {
    inquiry.hostReaders = oneRankOfEachHost(roster_.job());
    inquiry.asksNccl |= slowdown.cause == SlowCause::Gpu;
    // The slow rank must answer in full, as only then does it look for threads blocked in I/O.
    std::vector<Rank> witnesses = inquiry.witnesses.list();
    witnesses.push_back(slowdown.ranks.lowest());
    inquiry.witnesses = RankSet(witnesses);
  }
}

void Slowdowns::announce() {
  for (const Slowdown& slowdown : std::exchange(unannounced_, {})) {
    warn(slowdown);
  }
}

void Slowdowns::warn(const Slowdown& slowdown) {
  Report report = reportOfSlowdown(roster_.job(), slowdown);
  report.message = log_.inWorld(report.message);
  report.unixTime = std::time(nullptr);
  log_.announce(
      {.text = report.message, .event = Event::Slowdown, .posts = true, .report = report});
}

} // namespace watchdog
