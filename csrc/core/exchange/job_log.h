#pragma once

#include <optional>
#include <set>

#include "core/diagnose/finding.h"
#include "core/diagnose/stragglers.h"
#include "core/exchange/roster.h"

namespace watchdog {

// Decides what is worth a line in the log, and has it logged once for the whole job.
class JobLog {
 public:
  explicit JobLog(Roster& roster) : roster_(roster) {}

  bool wantsToWarn(const Finding& finding, Millis now) const;
  void warn(const Finding& finding, Report report, Millis now);
  // A verdict has ended the wait, so there is nothing more to say of it.
  void dropWarning() {
    warned_.reset();
  }
  void say(const std::string& text);

  // Says when a wait has ended, and now and then who is missing or slow.
  void tick(Millis now);
  // For a job that ends before it was time to say those things.
  void finish(Millis now);
  // For all but a job's first coordinator, so that those ranks are named once.
  void ignoreStrangers() {
    strangersSettled_ = true;
  }

  const StragglerWatch& stragglers() const {
    return stragglers_;
  }

 private:
  struct Warned {
    Rank rank = kNoRank;
    WaitId wait = 0; // 0 for a fault with no wait, which never ends
    uint64_t key = 0;
    bool proof = false;
    Millis began = 0;
    Millis next = 0;
    uint64_t failedWaits = 0; // of that rank, at the time
    bool hasFailed = false;
    bool isPosted = false;
    std::set<Cause> verdicts; // that it would have had
    Report report; // the latest
  };
  struct Spacing {
    Millis next = 0;
    Millis gap = 30'000;
  };

  bool isNewVerdict(const Finding& finding) const;
  void announce(Notice notice, Rank logger);
  void checkForEnd(Millis now);
  void checkForStrangers(Millis now);
  void checkForStraggler(Millis now);

  Roster& roster_;
  std::optional<Warned> warned_;
  std::map<Cause, Spacing> earlyWarnings_;
  Millis nextCheck_ = 0;
  std::optional<Millis> strangersSince_;
  bool strangersSettled_ = false;
  StragglerWatch stragglers_;
  Rank slowest_ = kNoRank;
  Millis slowestSince_ = 0;
  Millis stragglerNamedAt_ = 0;
  Millis stragglerGaps_ = 2; // in units of warn_after
};

} // namespace watchdog
