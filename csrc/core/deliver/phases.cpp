#include "core/deliver/phases.h"

#include <algorithm>

#include "core/coordinator/messages.h"

namespace watchdog::phases {
namespace {

class Stepper {
 public:
  Stepper(const State& state, const Terms& terms, const Facts& facts, Millis now)
      : state_(state), terms_(terms), facts_(facts), now_(now) {}

  Step run(Event event) {
    state_.isSignalled = state_.isSignalled && !facts_.isSignalDeferred;
    if (state_.phase != Phase::Closed) {
      take(event);
    }
    for (Phase before = state_.phase; advance(), state_.phase != before;) {
      before = state_.phase;
    }
    return {state_, std::move(effects_)};
  }

 private:
  void emit(Effect effect) {
    effects_.push_back(effect);
  }
  void enter(Phase phase) {
    state_.phase = phase;
    state_.since = state_.repeatAt = now_;
  }
  void close() {
    enter(Phase::Closed);
    emit(Effect::Close);
  }
  Millis spent() const {
    return now_ - terms_.receivedAt;
  }
  bool isDue(Millis period) {
    const bool due = now_ >= state_.repeatAt;
    state_.repeatAt = due ? now_ + period : state_.repeatAt;
    return due;
  }
  bool isDueToRaise() const {
    return !facts_.raisesOnlyInCalls || facts_.isBlockedOnFailedCall || facts_.hasRaised;
  }
  // Returns whether a save is under way, but None once the verdict has waited too long for saves.
  // That limit is never shorter than the time that torch's own timeout would have left.
  Saves saves() const {
    const Millis allowed = std::max(kLongestSave, terms_.saveTime);
    return spent() < terms_.rescueTime + allowed ? facts_.saves : Saves::None;
  }

  void take(Event event) {
    if (event == Event::WorldEnded) {
      close();
    } else if (event == Event::Postponed && now_ < state_.releaseAt) {
      state_.releaseAt = std::max(state_.releaseAt, now_ + kPostponement);
    } else if (event == Event::Released && !state_.isReleased()) {
      state_.releaseAt = now_;
      if (state_.phase == Phase::Preparing) {
        emit(Effect::Quarantine); // We refuse saves now, as the other ranks are aborting already.
      }
    } else if (
        event == Event::Enforced && state_.phase == Phase::Dormant && facts_.isSpared &&
        !facts_.isInScope) {
      emit(Effect::EnterScope);
      enter(Phase::Raising);
      isEnforced_ = true;
    }
  }

  void advance() {
    switch (state_.phase) {
      case Phase::Preparing:
        return prepare();
      case Phase::AwaitingSaves:
        return awaitSaves();
      case Phase::Ready:
        return awaitRelease();
      case Phase::Dormant:
        return lieDormant();
      case Phase::Raising:
        return raise();
      case Phase::Handling:
        return awaitRecovery();
      case Phase::Exiting:
        return exit();
      case Phase::Closed:
        return;
    }
  }

  void prepare() {
    const bool hasChores =
        (!facts_.isAnnounced && spent() < kAnnouncingTime) ||
        (!facts_.isDumpedAndPosted && spent() < kDumpingTime) ||
        (!facts_.areOtherWorldsTold && spent() < kRelayTime + terms_.rescueTime) ||
        (facts_.isRescuing && spent() < terms_.rescueTime);
    if ((facts_.areGuardsUp || spent() >= kGuardingTime) &&
        (!hasChores || now_ >= state_.releaseAt)) {
      enter(Phase::AwaitingSaves);
    }
  }

  // Waits for this rank's saves, and asks the coordinator to delay the error meanwhile. If that
  // gets no answer, this rank must be ready before the others raise by themselves.
  void awaitSaves() {
    if (saves() != Saves::None && spent() < terms_.saveTime &&
        now_ < state_.releaseAt - kReadyAhead) {
      if (saves() == Saves::UnderWay && isDue(kAskToPostponeEvery)) {
        emit(Effect::AskToPostpone);
      }
      return;
    }
    if (facts_.isRescuing) {
      emit(Effect::StopRescue);
    }
    emit(Effect::Quarantine);
    emit(Effect::SayReady);
    signalBeforeAbort();
    enter(Phase::Ready);
    isJustReady_ = true;
  }

  // An NCCL abort lets a thread go on with garbage, so its exception must be pending first.
  void signalBeforeAbort() {
    if (facts_.isInScope && facts_.aborts && saves() != Saves::UnderWay) {
      emit(Effect::Signal);
      state_.isSignalled = true;
    }
  }

  // Reporting ready may show that the rank must exit. The facts of that step are older, so the
  // backends are released in the next step at the earliest.
  void awaitRelease() {
    if (now_ < state_.releaseAt || isJustReady_) {
      return;
    }
    emit(Effect::Quarantine); // A call may have been queued on the GPU since, so refuse saves.
    signalBeforeAbort(); // We signal again, as another error may have replaced ours.
    emit(Effect::ReleaseBackends);
    enter(Phase::Dormant);
  }

  void lieDormant() {
    const bool mayBeEnforced =
        facts_.isSpared && !facts_.isInScope && now_ - state_.since < kEnforcementTime;
    if (facts_.mustExit && facts_.hasRaised) {
      enter(Phase::Exiting);
    } else if (facts_.isInScope && isDueToRaise()) {
      enter(Phase::Raising);
    } else if (
        !facts_.mustExit && !mayBeEnforced &&
        (facts_.hasMovedOn || !(facts_.isInScope || facts_.isSpared))) {
      close();
    }
  }

  void raise() {
    if (facts_.mustExit) {
      return enter(Phase::Exiting);
    }
    // After an abort the main thread must raise, even if another thread has.
    if (facts_.hasRaised && (state_.isSignalled || !facts_.aborts)) {
      state_.phase = Phase::Handling;
      return;
    }
    if (!isDueToRaise() && !isEnforced_) {
      return enter(Phase::Dormant);
    }
    if (saves() == Saves::UnderWay) {
      state_.since = now_;
      state_.isSignalled = false;
      emit(Effect::RestartLastResort);
    } else if (facts_.isBeyondHelp) {
      enter(Phase::Exiting);
    } else if (saves() == Saves::None && !state_.isSignalled) {
      if (now_ - state_.since >= kSignalAfter) {
        emit(Effect::Signal);
        state_.isSignalled = true;
      }
    } else if (saves() == Saves::None && now_ - state_.since >= kForceEvery && isDue(kForceEvery)) {
      emit(Effect::Force);
    }
  }

  void awaitRecovery() {
    if (facts_.hasMovedOn) {
      close();
    } else if (facts_.aborts && !state_.isSignalled && facts_.isSignalDeferred) {
      enter(Phase::Raising); // Only a thread other than the main one has raised so far.
    } else if (facts_.isBeyondHelp && !hasReprieve_) {
      enter(Phase::Exiting);
    }
  }

  // A rank that turns out to be saving is not stuck, so the countdown to its forced exit restarts.
  void exit() {
    if (saves() == Saves::None) {
      emit(Effect::Exit);
    } else if (saves() == Saves::UnderWay && !facts_.mustExit) {
      emit(Effect::RestartLastResort);
      enter(facts_.hasRaised ? Phase::Handling : Phase::Raising);
      hasReprieve_ = true;
    }
  }

  State state_;
  const Terms& terms_;
  const Facts& facts_;
  const Millis now_;
  std::vector<Effect> effects_;
  // These three flags mark what this step has just done, since the facts were gathered before it.
  bool isJustReady_ = false;
  bool isEnforced_ = false;
  bool hasReprieve_ = false;
};

} // namespace

Step step(const State& state, Event event, const Terms& terms, const Facts& facts, Millis now) {
  return Stepper(state, terms, facts, now).run(event);
}

bool dependsOnSaves(const State& state, const Facts& facts) {
  return state.phase != Phase::Closed &&
         ((state.phase != Phase::Dormant && state.phase != Phase::Handling) || facts.isBeyondHelp);
}

} // namespace watchdog::phases
