#pragma once

#include "core/coordinator/job_log.h"
#include "core/coordinator/succession.h"
#include "core/diagnose/slowdowns.h"
#include "core/diagnose/wait_meter.h"

namespace watchdog {

// Finds out why ranks keep waiting, and warns once of each cause. Each step is taken only if the
// cheaper one before it shows lost time: the heartbeats' counters, the times of the recent calls,
// and samples of the ranks' stacks.
class Slowdowns {
 public:
  Slowdowns(Roster& roster, Succession& succession, JobLog& log)
      : roster_(roster), succession_(succession), log_(log) {}

  void tick(Millis now);
  void onTimeline(Rank rank, Timeline timeline);
  // Notes causes that have had their warning, here or from an earlier coordinator.
  void noteTold(const std::vector<Slowdown>& slowdowns);

  // A slowdown's warning is held back for one inquiry, which gathers evidence about the hosts.
  bool needsInquiry() const {
    return !unannounced_.empty();
  }
  void addTo(Inquiry& inquiry) const;
  void announce();

  const std::vector<Slowdown>& current() const {
    return current_;
  }
  // Returns a meter of how much each rank has waited in the last minute or two.
  const WaitMeter& recentWaits() const {
    return older_;
  }

 private:
  enum class State : uint8_t { Idle, Timing, Sampling };

  Millis warnAfter() const;
  Millis period() const;
  void checkShares(Millis now);
  void askForTimes(Millis lookBack, Millis now);
  void askForSamples(const Timelines& timed, Interval covered, Millis now);
  void ask(TimelineRequest request, const Timelines& timed, Millis deadline);
  void conclude(Millis now);
  bool isExplained(const Charges& charges, Millis now) const;
  void onSampled(const Timelines& timelines, const Charges& charges, Millis now);
  void warn(const Slowdown& slowdown);

  Roster& roster_;
  Succession& succession_;
  JobLog& log_;
  WaitMeter older_;
  WaitMeter newer_;
  Millis turnedAt_ = 0;

  State state_ = State::Idle;
  WaitMeter sinceCheck_;
  Millis checkedAt_ = 0;
  Millis waitedAt_ = 0; // A check last found a rank that waits enough to be examined at this time.
  // Each rank waited for this share of its time when timelines were last asked for.
  std::vector<double> examinedShares_;
  Backoff examinations_;
  std::vector<Rank> examined_;
  Millis lookBack_ = 0;
  uint64_t request_ = 0;
  std::unordered_set<Rank> awaited_;
  Millis deadline_ = 0;
  Timelines timelines_;

  std::vector<Slowdown> current_;
  Millis slowSince_ = 0;
  Millis sampledAt_ = 0;
  double sampledCost_ = 0;
  std::vector<Slowdown> told_;
  std::vector<Slowdown> unannounced_;
};

} // namespace watchdog
