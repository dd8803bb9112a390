#pragma once

#include <optional>

#include "core/coordinator/messages.h"
#include "core/host/host.h"
#include "core/sample/machine.h"
#include "core/sample/sampler.h"
#include "core/sample/usual_waits.h"

namespace watchdog {

// Decides when this rank sends its status to one coordinator, and what that status holds.
class Reporter {
 public:
  Reporter(
      Sampler& sampler,
      Host& host,
      Machine& machine,
      const Identity& self,
      WorldId world,
      bool late);

  // Notes that the process has left this non-default communicator, and goes on running.
  void leave() {
    hasLeft_ = true;
  }

  std::optional<Status> due(Millis now);
  Status routine(Millis now);
  // Returns the status that the coordinator has asked for. Inspecting the threads takes a while, so
  // the time is read from `readClock` before and after.
  Status answer(const Inquiry& inquiry, const std::function<Millis()>& readClock);

 private:
  Life life() const;
  Status wrap(Snapshot snapshot, Millis now);

  Sampler& sampler_;
  Host& host_;
  Machine& machine_;
  const Rank rank_;
  const Rank worldSize_;
  const WorldId world_;
  const bool late_;
  bool hasLeft_ = false;
  Millis sentAt_ = -kNever;
  uint64_t sentNews_ = 0;
  uint64_t sentProgress_ = 0;
  uint64_t lastProgress_ = 0;
  // These two hold takeAllowance()'s state, which limits the statuses sent between heartbeats: one
  // for changes in the waits, and one for pauses in the calls.
  Millis forNews_ = 0;
  Millis forPauses_ = 0;
  UsualWaits usualWaits_;
  size_t troubles_ = 0; // This many waits were overdue or had failed at the last sample.
  bool inDebugger_ = false;
};

} // namespace watchdog
