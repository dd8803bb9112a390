#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <tuple>

#include "core/deliver/case.h"
#include "core/deliver/step_calls.h"

namespace watchdog {

// Takes this rank's part in the agreement on each step, as core/model/vote.h describes. The job's
// thread says where it stands, in voter_waits.cpp. The monitor's thread sends that as a vote, and
// frees the job's thread from the calls of a doomed step, in voter.cpp.
class Voter {
 public:
  explicit Voter(Case::Context& context) : context_(context) {}

  // ---- Only the thread that runs the steps calls these, without the GIL.

  // A wait ends with a ruling or a verdict, or with neither if the watchdog has stopped.
  struct Answer {
    Ruling ruling;
    std::shared_ptr<Incident> verdict;
    bool isFinal = false; // No skip can deal with the verdict.
  };
  struct Caller {
    SiteId site = 0;
    std::function<void()> checkSignals;
  };

  // Begins a step, once the thread's earlier calls have ended, so that no abort can spoil those.
  // Returns the verdict that has failed one of them instead, or null.
  std::shared_ptr<Incident> open(uint64_t round, Rank worldSize, const Caller& caller);
  // Waits for the step's calls so far. The answer is empty unless the step is doomed.
  Answer awaitCalls(const Caller& caller);
  // Waits for the round's end. A rank that has not left the block stops waiting if it is doomed.
  // The fingerprints of the step's calls are added to the vote's if `comparesCalls` is set.
  Answer cast(Vote vote, bool comparesCalls, const Caller& caller);
  void close();
  // Returns whether one of our errors has been raised on this rank during the step.
  bool wasInterrupted() const;
  std::string beyondRepair() const {
    return latestCalls_ ? latestCalls_->beyondRepair() : "";
  }

  // ---- Only the monitor's thread calls these.

  void tick();
  // Returns the ruling's kind, or None if this rank has had it before.
  Ruling::Kind onRuling(Ruling ruling);
  // A new coordinator has had none of this rank's votes, and may lack the last ruling.
  void onWelcome();
  // Lets the failed calls of a doomed step raise, and aborts their backends.
  void stop();
  void forgetWorld();
  bool isBusy() const {
    return echo_ != nullptr;
  }
  // Returns whether the job's thread is still inside a step that cannot take effect.
  bool mustLeave() const;
  // Returns whether the job's thread waits for leave to run its optimizer.
  bool awaitsCommit() const;

  // This wakes the monitor for a vote to commit, which needs no fresh look at the rank.
  const std::unique_ptr<Timer> bell = os().makeBell();

 private:
  struct Step {
    std::shared_ptr<const StepCalls> calls; // This is null outside a step.
    Vote vote;
    bool comparesCalls = true;
  };

  Answer interruption(bool endsAtDoom, SiteId site);
  std::shared_ptr<Incident> unheardVerdict();
  void openVoteLane(uint64_t slot);
  void arrive(uint64_t slot, SiteId site);
  void depart();

  void send(Step step, const Ruling& doom);
  void halt(const StepCalls& calls, const Ruling& doom);
  void fail(std::vector<LaneId> ids);
  void finish(const Ruling& ruling);

  Case::Context& context_;

  mutable std::mutex
      mutex_; // This guards the next four members, and no other lock is taken under it.
  Step step_;
  Ruling doom_; // The next step's doom can arrive before the job's thread has read `decided_`.
  Ruling decided_;
  std::shared_ptr<Incident> echoForJob_;
  std::condition_variable news_;

  // Only the job's thread uses these.
  std::shared_ptr<const StepCalls> latestCalls_;
  std::vector<std::shared_ptr<Incident>> heard_;
  Rank worldSize_ = 1;
  std::shared_ptr<Lane> voteLane_;
  bool hasRenewedLane_ = false;
  Batch barrier_;
  uint64_t barrierSlot_ = 0; // This is 0 unless `barrier_` is pending.

  // Only the monitor's thread uses these.
  std::shared_ptr<Incident> echo_; // The failed calls of a doomed step raise this.
  Lanes failed_;
  size_t released_ = 0; // This many of `failed_` have been aborted.
  DoneFlag isQuiet_; // The failed calls have stopped moving data.
  bool hasStopped_ = false;
  bool isStopping_ = false;
  std::tuple<uint64_t, Stance, bool, bool> sent_;
};

} // namespace watchdog
