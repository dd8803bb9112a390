#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "core/deliver/case.h"
#include "core/deliver/voter.h"

namespace watchdog {

// Makes this rank raise for each hang that the coordinator diagnoses, with one Case for each.
class Delivery {
 public:
  using News = Case::News;

  Delivery(const std::shared_ptr<Recorder>& recorder, Sampler& sampler, Host& host);

  // ---- Only the monitor's thread calls these.
  void onVerdict(Verdict verdict, Rank self, Millis now, WorldId world = kDefaultWorld);
  void onStep(const VerdictStep& step, Millis now);
  void onRuling(Ruling ruling, Millis now);
  std::vector<std::pair<WorldId, Message>> tick(Millis now);
  std::vector<News> takeNews() {
    return std::exchange(context_.news, {});
  }
  void forgetWorld(WorldId world, Millis now);
  void standDown();

  bool isBusy() const;
  // Returns whether printing or preparing for a verdict still keeps the process from exiting.
  bool isSpeaking() const;
  bool hasOpenVerdict() const {
    return !cases_.empty();
  }
  // Returns whether some rank may still be preparing for a verdict, as by running on_hang.
  bool awaitsRelease() const;
  // Returns whether the ranks of `world` are still preparing to raise an error.
  bool isAtWorkIn(WorldId world) const;
  // Returns the id by which the coordinator of `world` knows the error being raised here, or 0.
  uint64_t lastInScope(WorldId world = kDefaultWorld) const;

  // ---- Any thread may call these.
  std::shared_ptr<Incident> latest() const;
  SaveWatch& saves() const {
    return *context_.saves;
  }

  Announcer announcer; // Most of its methods are only for the monitor's thread.
  ArmedError armedError;
  Voter voter{context_};

 private:
  Case* find(uint64_t verdict);
  const Case* siblingOf(const Verdict& verdict, WorldId world) const;
  void handle(Case* current, phases::Event event, Millis now);
  void tidy();

  Case::Context context_;
  std::list<Case> cases_;
  std::set<uint64_t> seen_;
  // This is the job's call count when a failed group was destroyed. More calls mean recovery.
  uint64_t callsAtWorldEnd_ = 0;
  Millis lastTickAt_ = kNever; // tick() last ran at this time, by the steady clock.

  mutable std::mutex mutex_; // This guards `latest_`, and no other lock is taken under it.
  std::shared_ptr<Incident> latest_;
};

} // namespace watchdog
