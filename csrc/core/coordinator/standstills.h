#pragma once

#include "core/coordinator/job_log.h"

namespace watchdog {

// Warns once when the job has stopped although no rank waits for another, and says when it goes on.
class Standstills {
 public:
  Standstills(Roster& roster, JobLog& log) : roster_(roster), log_(log) {}

  void tick(bool isWarningOpen, Millis now);
  bool needsInquiry() const {
    return state_ == State::Suspected;
  }
  void addTo(Inquiry& inquiry);
  // Warns, if the answers to the inquiry still show the standstill.
  void conclude();

 private:
  enum class State : uint8_t { Moving, Suspected, Asked, Warned };

  Roster& roster_;
  JobLog& log_;
  State state_ = State::Moving;
  Millis nextCheck_ = 0;
  Rank suspect_ = kNoRank;
  Standstill warnedOf_;
  Report report_;
};

} // namespace watchdog
