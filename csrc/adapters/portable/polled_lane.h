#pragma once

#include <memory>
#include <vector>

#include "core/record/recorder.h"

namespace watchdog {

// Holds what the basic adapter, which polls Flight Recorder and intercepts no call, last read about
// one group: the count of calls, some finished calls, and the one that is stuck. Only one thread at
// a time may write it.
class PolledLane final : public Lane {
 public:
  static std::shared_ptr<PolledLane> open(
      Recorder& recorder, LaneInfo info, bool isOnDevice, bool onlyWarns);
  // Returns whether the monitor thread has asked, since the last call, to reread Flight Recorder.
  static bool takeRequest();

  using Lane::Lane;
  using Lane::skipTo;

  // Adds finished calls, which must be in order. Calls that were added before are skipped.
  void noteFinished(const std::vector<Record>& calls);
  // Records the call that a thread is stuck in. Passing the same call again keeps its wait's age.
  Ticket setStuck(Record call);
  void clearStuck();

  bool refresh() override;
  Traffic traffic() const override;
  void release() override {}
  void retire() override;
  void standDown() override {}

 private:
  Ticket stuck_;
  uint64_t stuckSlot_ = 0;
  uint64_t finishedUpTo_ = 0;
};

} // namespace watchdog
