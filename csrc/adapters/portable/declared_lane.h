#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "adapters/portable/stream_events.h"
#include "core/record/recorder.h"

namespace watchdog {

// Records the calls that a library outside torch.distributed reports, from any thread.
class DeclaredLane final : public Lane, public std::enable_shared_from_this<DeclaredLane> {
 public:
  struct Declaration {
    WorldId world = 0;
    std::string name;
    Rank rank = 0;
    Rank size = 1;
    Traits traits;
    // This aborts the communicator to unblock its callers, on a detached thread. It may be empty.
    std::function<void()> abort;
  };
  static std::shared_ptr<DeclaredLane> open(
      std::shared_ptr<Recorder> recorder, Declaration declared);
  DeclaredLane(LaneInfo laneInfo, std::shared_ptr<Recorder> ofProcess, std::function<void()> abort);

  // The calling thread records a call's start here. `name` matters only where calls match by name.
  Ticket begin(const Signature& call, std::string_view name, uint16_t marks, Ticket behind = {});
  void end(Ticket call, Micros beganAt);
  void endOnStream(Ticket call, StreamEvents::Event event);
  // Stops comparing this communicator's calls between ranks, because we may have missed some.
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
  std::mutex polling_; // This is held during CUDA queries, and is taken before mutex_.
  std::deque<InFlight> polled_;
  std::mutex mutex_; // This guards the members below.
  std::vector<InFlight> launched_;
  bool hasPoller_ = false;
};

} // namespace watchdog
