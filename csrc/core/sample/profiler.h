#pragma once

#include <memory>
#include <optional>

#include "core/coordinator/messages.h"
#include "core/host/host.h"
#include "core/record/recorder.h"

namespace watchdog {

// Answers the coordinator's requests for this rank's timeline. Only the monitor's thread uses it.
// The work is done on a thread of its own, because reading a stack may block.
class Profiler {
 public:
  Profiler(std::shared_ptr<Recorder> recorder, Host& host, WorldId world)
      : recorder_(std::move(recorder)), host_(host), world_(world) {}

  // Starts to build the timeline, and drops any earlier request. `offset` turns this host's steady
  // time into the coordinator's.
  void begin(const TimelineRequest& request, Micros offset);
  std::optional<Timeline> takeAnswer();

 private:
  struct Answer {
    std::atomic<bool> isReady{false};
    Timeline timeline;
  };

  const std::shared_ptr<Recorder> recorder_;
  Host& host_;
  const WorldId world_;
  std::shared_ptr<Answer> answer_; // Replacing or resetting this makes the sampling thread stop.
};

} // namespace watchdog
