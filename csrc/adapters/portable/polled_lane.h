#pragma once

#include <memory>
#include <vector>

#include "core/record/recorder.h"

namespace watchdog {

// A lane of the basic adapter. It holds what its poller last read in the backend's own record: the
// count, some finished calls, and the one that is stuck. Only one thread at a time may write it.
class PolledLane final : public Lane {
 public:
  static std::shared_ptr<PolledLane> open(Recorder& recorder, LaneInfo info, bool isOnDevice);
  // Whether the monitor has asked, since the last call of this, for all lanes to be read.
  static bool takeRequest();

  using Lane::Lane;
  using Lane::skipTo;

  // In the order of their slots. Those that it already has are left out.
  void noteFinished(const std::vector<Record>& calls);
  // Its wait goes on if it is the same call as before.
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
