#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "adapters/portable/stream_events.h"
#include "core/record/recorder.h"

namespace watchdog {

// A lane of a communicator outside torch, whose calls somebody tells us of. For any thread.
class DeclaredLane final : public Lane, public std::enable_shared_from_this<DeclaredLane> {
 public:
  struct Declaration {
    WorldId world = 0;
    std::string name;
    Rank rank = 0;
    Rank size = 1;
    Traits traits;
    std::function<void()> abort; // frees its waiters, if anything can; on a detached thread
  };
  static std::shared_ptr<DeclaredLane> open(
      std::shared_ptr<Recorder> recorder, Declaration declared);
  DeclaredLane(LaneInfo laneInfo, std::shared_ptr<Recorder> ofProcess, std::function<void()> abort);

  // On the thread that makes the call. `name` counts only if the lane matches by name.
  Ticket begin(const Signature& call, std::string_view name, uint16_t marks, Ticket behind = {});
  void end(Ticket call, int64_t beganNanos);
  // It ends when the event has happened.
  void endOnStream(Ticket call, StreamEvents::Event event);
  // Some of its calls were not seen, or may not have met the other members'.
  void loseCount();

  bool refresh() override;
  void release() override;
  void retire() override {}
  void standDown() override {}

  const std::shared_ptr<Recorder> recorder;

 private:
  struct InFlight {
    Ticket call;
    StreamEvents::Event event;
  };

  void pollWhileInFlight();
  bool isPendingOnAnyLane(Ticket call) const;

  const std::function<void()> abort_;
  std::mutex polling_; // held while CUDA is asked; mutex_ may follow it
  std::deque<InFlight> polled_;
  std::mutex mutex_; // a leaf, for all below
  std::vector<InFlight> launched_;
  bool hasPoller_ = false;
};

} // namespace watchdog
