#include "core/coordinator/tally.h"

#include <algorithm>

#include "core/base/process.h"
#include "core/wording/skips.h"

namespace watchdog {

void Tally::onJoined(Rank rank) {
  if (round_.ruling.kind != Ruling::Kind::None) {
    roster_.send(rank, round_.ruling);
  }
}

void Tally::onVote(Rank rank, Vote vote, Millis now) {
  if (vote.round == last_.round) {
    roster_.send(rank, last_);
    return;
  }
  if (vote.round < last_.round || (!round_.votes.empty() && vote.round != round_.ruling.round)) {
    roster_.send(rank, Ruling{vote.round, Ruling::Kind::Split, causeOfOtherCount(rank)});
    return;
  }
  if (round_.votes.empty()) {
    round_ = {.ruling = {.round = vote.round}, .beganAt = now};
  }
  if (auto cause = std::exchange(vote.cause, {}); !round_.ruling.cause.isSet()) {
    round_.ruling.cause = std::move(cause);
  }
  round_.votes[rank] = std::move(vote);
}

void Tally::adopt(Ruling ruling) {
  if (!ruling.endsRound() || ruling.round <= last_.round) {
    return;
  }
  if (ruling.round == round_.ruling.round) {
    endRound(std::move(ruling));
  } else {
    last_ = std::move(ruling);
  }
}

// Returns whether the rank casts no votes, because its watchdog is off or only warns. Such a rank
// runs each block of watchdog.step() as plain code, and so never skips one.
bool Tally::runsWithoutSteps(Rank rank) const {
  const Snapshot& own = roster_.job()[rank].snapshot;
  return !round_.votes.contains(rank) && (own.life == Life::Disabled || !own.raises);
}

bool Tally::isUnknown(Rank rank) const {
  return !round_.votes.contains(rank) && !runsWithoutSteps(rank) &&
         roster_.job()[rank].presence == Presence::Unknown;
}

// Returns the ranks that pass the test. A process without a group has no peers, so none is listed.
std::vector<Rank> Tally::ranksThat(bool (Tally::*test)(Rank) const) const {
  std::vector<Rank> ranks;
  for (Rank rank = 0; rank < roster_.worldSize() && roster_.worldSize() > 1; ++rank) {
    if ((this->*test)(rank)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

bool Tally::hasAllVotes() {
  Rank& rank = round_.awaited;
  while (rank < roster_.worldSize() && (round_.votes.contains(rank) || runsWithoutSteps(rank))) {
    ++rank;
  }
  return rank == roster_.worldSize() || roster_.worldSize() == 1;
}

size_t Tally::count(Stance stance) const {
  return std::ranges::count(round_.votes, stance, [](auto& each) { return each.second.stance; });
}

std::vector<uint64_t> Tally::unequalFingerprints() const {
  struct Sum {
    Fingerprint first;
    Rank alike = 0;
    uint64_t balance = 0;
    bool differs = false;
  };
  std::map<uint64_t, Sum> sums;
  for (const auto& [rank, vote] : round_.votes) {
    for (const Fingerprint& each : vote.fingerprints) {
      Sum& sum = sums.try_emplace(each.id, Sum{each}).first->second;
      sum.differs = sum.differs || each.hash != sum.first.hash || each.members != sum.first.members;
      sum.balance += each.balance;
      ++sum.alike;
    }
  }
  std::vector<uint64_t> unequal;
  for (const auto& [id, sum] : sums) {
    if (sum.differs || sum.alike != sum.first.members || sum.balance != 0) {
      unequal.push_back(id);
    }
  }
  return unequal;
}

Ruling::Kind Tally::splitOver(const std::vector<Rank>& withoutVote) {
  round_.withoutVote = RankSet(withoutVote);
  return Ruling::Kind::Split;
}

// Returns the next ruling for a step that some rank has a cause to skip. No call is failed unless
// every rank can hear of that, since an abort hands the others garbage.
Ruling::Kind Tally::afterCause() {
  using enum Ruling::Kind;
  const Ruling::Kind present = round_.ruling.kind;
  if (present != None && !hasAllVotes()) {
    return present;
  }
  if (const auto without = ranksThat(&Tally::runsWithoutSteps); !without.empty()) {
    return splitOver(without);
  }
  if (present == None) {
    return ranksThat(&Tally::isUnknown).empty() ? Doomed : None;
  }
  if (present == Doomed) {
    const auto hasStopped = [](const auto& each) { return each.second.hasStopped; };
    return std::ranges::all_of(round_.votes, hasStopped) ? Stop : Doomed;
  }
  const size_t failed = count(Stance::Failed);
  const size_t abandoned = count(Stance::Abandoned);
  if (failed + abandoned < round_.votes.size()) {
    return Stop;
  }
  return abandoned == 0 ? Skip : failed == 0 ? Resume : Split;
}

Ruling::Kind Tally::next(Millis now) {
  using enum Ruling::Kind;
  if (now - round_.beganAt >= kJoiningTime && round_.ruling.kind == None) {
    if (const auto unknown = ranksThat(&Tally::isUnknown); !unknown.empty()) {
      return splitOver(unknown);
    }
  }
  if (round_.ruling.cause.isSet()) {
    return afterCause();
  }
  if (!hasAllVotes() || count(Stance::Ready) + count(Stance::Repaired) < round_.votes.size()) {
    return None;
  }
  // A rank that has turned the watchdog off since it voted has not heard of the skip.
  if (count(Stance::Repaired) > 0 && std::ssize(round_.votes) < roster_.worldSize()) {
    return splitOver(ranksThat(&Tally::runsWithoutSteps));
  }
  return unequalFingerprints().empty() ? Commit : Check;
}

void Tally::endRound(Ruling ruling) {
  last_ = std::move(ruling);
  const Packet packet = encode(last_);
  for (const auto& [rank, vote] : std::exchange(round_, {}).votes) {
    roster_.send(rank, packet);
  }
}

void Tally::announceSkip() {
  const Rank logger = roster_.logger();
  const Rank poster = roster_.poster();
  Notice notice{.text = describeSkip(*last_.cause), .event = Event::Skip, .report = *last_.cause};
  notice.posts = poster == logger;
  roster_.send(logger, notice);
  if (poster != logger) {
    notice.logs = false;
    notice.posts = true;
    roster_.send(poster, notice);
  }
}

bool Tally::tick(bool mayEndRound, Millis now) {
  while (!round_.votes.empty()) {
    const Ruling::Kind kind = next(now);
    if (kind == round_.ruling.kind || (kind >= Ruling::Kind::Commit && !mayEndRound)) {
      return false;
    }
    round_.ruling.kind = kind;
    if (!round_.ruling.endsRound()) {
      roster_.broadcast(round_.ruling);
      continue;
    }
    const bool skips = kind == Ruling::Kind::Skip;
    if (kind == Ruling::Kind::Split && !round_.withoutVote.empty()) {
      round_.ruling.cause = causeOfMissingVotes(round_.withoutVote, *round_.ruling.cause);
    }
    round_.ruling.unequal = unequalFingerprints();
    round_.ruling.nonce = skips ? randomNumber() : 0;
    endRound(round_.ruling);
    if (skips) {
      announceSkip();
      return true;
    }
  }
  return false;
}

} // namespace watchdog
