#include "core/coordinator/order_check.h"

#include "core/wording/explain.h"

namespace watchdog {
namespace {

constexpr size_t kMostAsked = 8;
constexpr size_t kMostLanes = 1024;
// This many calls before the suspicious ones are fetched, to see if the ranks were in step.
constexpr uint64_t kCallsBefore = 32;
constexpr uint64_t kCallsAfter = 8;

} // namespace

void OrderCheck::follow(
    const OrderLead& lead, const RankSet& members, uint64_t inquiry, Millis now) {
  const auto [lane, first, last] = lead.focus;
  if (hasWarned_ || asked_ || (spacings_.size() >= kMostLanes && !spacings_.contains(lane)) ||
      !spacings_[lane].isDue(now)) {
    return;
  }
  spacings_[lane].postpone(now, kOrderCheckGaps);
  std::vector<Rank> ranks{lead.rank, lead.otherRank};
  for (const Rank rank : members.list()) {
    if (ranks.size() < kMostAsked && rank != lead.rank && rank != lead.otherRank &&
        roster_.job()[rank].isActive()) {
      ranks.push_back(rank);
    }
  }
  const Inquiry question{
      inquiry,
      Depth::Sites,
      {{lane, first - std::min(first, kCallsBefore), last + kCallsAfter}},
      RankSet(ranks)};
  Asked asked{inquiry, lane, now + kOrderCheckPatience};
  for (const Rank rank : ranks) {
    asked.ranks.push_back({.rank = rank});
    roster_.send(rank, question);
  }
  asked_ = std::move(asked);
}

void OrderCheck::onStatus(Rank rank, const Status& status, Millis now) {
  if (!asked_ || status.inquiry != asked_->inquiry) {
    return;
  }
  for (CallsOfRank& each : asked_->ranks) {
    if (each.rank == rank) {
      each.snapshot = status.snapshot;
      ++asked_->answers;
    }
  }
  tick(now);
}

void OrderCheck::tick(Millis now) {
  if (!asked_ || (asked_->answers < asked_->ranks.size() && now < asked_->deadline)) {
    return;
  }
  const Asked asked = std::move(*asked_);
  asked_.reset();
  if (asked.answers < asked.ranks.size() || !comparableLanes(roster_.job()).contains(asked.lane)) {
    return;
  }
  if (const auto crossed = findCrossedCalls(asked.ranks, asked.lane)) {
    hasWarned_ = true;
    log_.say(describeCrossedCalls(asked.ranks[0], asked.ranks[1], asked.lane, *crossed));
  }
}

} // namespace watchdog
