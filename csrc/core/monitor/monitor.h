#pragma once

#include <memory>
#include <optional>

#include "core/deliver/delivery.h"
#include "core/exchange/messages.h"

namespace watchdog {

class MonitorLoop;

// What the job's threads may ask of the monitor's. Each method gives up after a bounded time.
class Monitor {
 public:
  // What another rank needs to join this one's channel.
  struct Invitation {
    Address address;
    Token token;
  };

  Monitor(const std::shared_ptr<Recorder>& recorder, Host& host, Rank rank);
  void start();
  // Tells the others why, if they can be told.
  void stop(Life life);

  // Opens the channel of a new default group. Nothing if `self.address.host` cannot be bound.
  std::optional<Invitation> openWorld(const Identity& self);
  bool follow(const Invitation& invitation);
  void closeWorld(Life life = Life::Destroyed);

  // Returns once the coordinator has this rank's present state.
  void flush();
  // A launcher kills all ranks when one fails, so that one stays while the others run on_hang. They
  // get `patience` to miss it.
  void awaitRescues(Millis patience);
  std::optional<std::string> status(bool withStacks);

  // Only for its methods that any thread may call.
  Delivery& delivery();

 private:
  const std::shared_ptr<MonitorLoop> loop_;
  std::atomic<uint64_t> peersAwaitedFor_{0}; // a verdict
};

} // namespace watchdog
