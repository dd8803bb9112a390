#pragma once

#include <deque>

#include "core/coordinator/succession.h"
#include "core/diagnose/finding.h"

namespace watchdog {

// Past this many failed groups, each rank is told only of its own, to keep the message small.
constexpr size_t kMostLanesForAll = 64;

uint64_t newVerdictId();
// If the suspect is itself blocked in an unrelated communicator, this notes its rank and wait.
void noteCrossing(const Job& job, const Finding& finding, Verdict& verdict);

// Takes the job through each verdict in step. No rank raises until all have been told and have run
// on_hang, because a launcher kills the rest as soon as one exits. verdict_content.cpp decides what
// a verdict says, and verdicts.cpp when its steps are taken.
class Verdicts {
 public:
  Verdicts(Roster& roster, const Succession& succession)
      : roster_(roster), succession_(succession) {}

  // Tells the ranks to raise. `traced` is the report of another communicator at fault, or null.
  void issue(const Finding& finding, const Report* traced, Millis now);
  // Sends the verdict to all ranks. Call this only once they are all ready for the previous one.
  void spread(Verdict verdict, Millis now);
  // Keeps a verdict of the acting coordinator, in case this rank takes over.
  void remember(const Verdict& verdict, Millis now);
  // Notes that the acting coordinator has let the ranks raise, so a takeover need not repeat that.
  void noteRelease(const VerdictStep& release);
  // Returns the recent verdicts that the ranks were never allowed to raise. Their coordinator may
  // have died before it told all ranks, so the next one must get them.
  std::vector<Verdict> unreleased(Millis now) const;
  // Sends out again a verdict that a dead coordinator left unfinished, unless that has been done.
  void resume(const Verdict& verdict, Millis now);

  // Call this after a skipped step, so that no later fault is taken for an earlier one's effect.
  void forget() {
    issued_.clear();
  }
  void onJoined(Rank rank, Millis now);
  void onStep(Rank rank, const VerdictStep& step, Millis now);
  void onDeposited(Rank rank, uint64_t verdict, bool hasArrived);
  void onStatus(Rank rank, const Status& status, Millis now);
  void tick(Millis now);

  bool isSpreading() const {
    return std::ranges::count(issued_, State::Spreading, &Issued::state) > 0;
  }
  // Returns whether this hang has already failed all these groups. Their ids must be sorted.
  bool hasFailed(const std::vector<LaneId>& lanes, uint64_t incident) const;

 private:
  enum class State : uint8_t {
    Remembered, // Another coordinator is spreading the verdict, or was.
    Spreading, // Some ranks have not reported ready yet.
    Released, // The ranks may raise.
  };
  struct Issued {
    Verdict verdict;
    Millis at = 0;
    State state = State::Remembered;
    std::unordered_set<Rank> unready; // The release waits for these ranks.
    // These ranks refuse saves and GPU reads, or will on waking, so an NCCL abort cannot harm them.
    std::unordered_set<Rank> told;
    bool hasBackendFailed = false;
    Millis releaseAt = 0;
    Millis postponedAt = -kNever;
    bool isEnforced = false; // The ranks that were allowed to go on have been told to raise too.
    std::set<Rank> exiting; // These ranks wait for a receipt before they exit.
    Millis firstExitAt = kNever;
  };

  Issued* find(uint64_t verdict);
  const Report* earlierReport(const Finding& finding, Millis now) const;
  const Report* twinOf(const Report& report, const RankSet& scope, Millis now) const;
  RankSet choosePrinters(const Verdict& verdict) const;
  void send(const Verdict& verdict);
  void depositWithLostRanks(Issued& issued);
  bool isBeyondReach(Rank rank) const;
  bool abortReachesUntoldRank(const Issued& issued) const;
  bool mayExit(const Issued& issued, Millis now) const;

  Roster& roster_;
  const Succession& succession_;
  std::deque<Issued> issued_;
};

} // namespace watchdog
