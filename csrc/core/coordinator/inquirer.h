#pragma once

#include "core/coordinator/roster.h"
#include "core/diagnose/finding.h"

namespace watchdog {

// Runs an inquiry: asks every rank for a fresh snapshot, and stores the answers.
class Inquirer {
 public:
  enum class State : uint8_t {
    Idle,
    Collecting,
    Answered, // Every rank has answered, has disconnected or is out of time.
  };
  struct Round {
    Inquiry inquiry;
    uint64_t suspectedKey = 0; // This identifies the suspected hang that we ask about, or is 0.
    int repeats = 0;
    bool hasNewcomer = false; // A rank joined meanwhile, and answered later than the others.
    std::map<Rank, Snapshot> heldBack; // Heartbeats wait here, so as not to overwrite answers.

    // Returns whether the finding is the suspected one, and the answers hold all that it needs.
    bool confirms(const Finding& finding) const;
  };

  explicit Inquirer(Roster& roster) : roster_(roster) {}

  uint64_t newId() {
    return ++lastId_;
  }
  Inquiry draft(const Finding* suspicion);
  void begin(Round round, Millis now);
  void onJoined(Rank rank, Millis now);
  // Stores a rank's heartbeat or answer. All of them pass here, even while no inquiry is open.
  void onStatus(Rank rank, Status&& status);
  void tick(Millis now);
  // Ends the inquiry, and marks the ranks that did not answer as silent.
  Round finish();
  void abandon() {
    state_ = State::Idle;
  }
  bool applyHeldBack(Round& round);

  State state() const {
    return state_;
  }
  bool isIdle() const {
    return state_ == State::Idle;
  }

 private:
  Roster& roster_;
  State state_ = State::Idle;
  Round round_;
  std::unordered_set<Rank> awaited_;
  Millis deadline_ = 0;
  // Ranks that join put off `deadline_`, but the inquiry ends by this time regardless.
  Millis lastDeadline_ = 0;
  uint64_t lastId_ = 0;
};

} // namespace watchdog
