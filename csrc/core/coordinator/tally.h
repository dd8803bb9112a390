#pragma once

#include <map>

#include "core/coordinator/roster.h"

namespace watchdog {

// Counts the votes on each step, as core/model/vote.h describes. Only the coordinator that holds
// every rank's vote can end a round, so a change of coordinator cannot end it in two ways.
class Tally {
 public:
  explicit Tally(Roster& roster) : roster_(roster) {}

  void onJoined(Rank rank);
  void onVote(Rank rank, Vote vote, Millis now);
  // Stores an earlier coordinator's ruling that a rank has passed on, for the ranks that missed it.
  void adopt(Ruling ruling);
  // `mayEndRound` is false while a verdict may be on its way, which the ranks must hear first.
  // Returns whether a step has just been skipped.
  bool tick(bool mayEndRound, Millis now);

 private:
  struct Round {
    // The latest ruling holds the round's number and the first cause to skip the step.
    Ruling ruling;
    std::map<Rank, Vote> votes;
    Rank awaited = 0; // Every rank below this one has voted, or never votes.
    Millis beganAt = 0;
    RankSet withoutVote; // The round ends in a Split because these ranks cannot vote.
  };

  bool runsWithoutSteps(Rank rank) const;
  bool isUnknown(Rank rank) const;
  bool hasAllVotes();
  size_t count(Stance stance) const;
  std::vector<Rank> ranksThat(bool (Tally::*test)(Rank) const) const;
  std::vector<uint64_t> unequalFingerprints() const;
  Ruling::Kind next(Millis now);
  Ruling::Kind afterCause();
  Ruling::Kind splitOver(const std::vector<Rank>& withoutVote);
  void endRound(Ruling ruling);
  void announceSkip();

  Roster& roster_;
  Round round_;
  Ruling last_;
};

} // namespace watchdog
