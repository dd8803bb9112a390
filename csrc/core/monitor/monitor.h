#pragma once

#include <memory>
#include <optional>

#include "core/deliver/delivery.h"
#include "core/monitor/membership.h"

namespace watchdog {

class MonitorLoop;

// The job's threads ask things of the monitor's thread through these methods, in bounded time.
class Monitor {
 public:
  // An Invitation holds the address and secret that another rank needs to connect to this one.
  struct Invitation {
    Address address;
    Token token;
  };

  Monitor(const std::shared_ptr<Recorder>& recorder, Host& host, Rank rank, Network& network);
  void start();
  // Stops the monitor, after telling the other ranks why.
  void stop(Life life);

  // Listens for the watchdogs of a new default group or other communicator. Returns nothing if the
  // address cannot be bound. A communicator other than the default is opened first without an
  // address, and is left once its groups have closed.
  std::optional<Invitation> openWorld(const Entrance& entrance);
  bool follow(const Invitation& invitation, WorldId world = kDefaultWorld);
  // Disconnects from the ranks of the default process group.
  void closeWorld(Life life = Life::Destroyed);
  // Disconnects from a communicator outside the default group, which must have no open groups.
  void leaveWorld(WorldId world);
  bool isIn(WorldId world);

  // Checks the NCCL backends for GPU faults and for calls that bypassed us. A rank that leaves a
  // group calls this first, so that its final report has them.
  void checkBackends();
  // Returns once the calls so far are known to match the peers', or a verdict has come.
  void awaitComparison();
  // Applies a change to this rank's state, and returns once every coordinator has been told of it.
  void flush(const std::function<void(Recorder::ProcessState&)>& change = [](auto&) {});
  // Keeps a failing rank alive while the others run on_hang, because a launcher kills all ranks
  // when one fails. If no verdict comes within `patience`, this stops waiting for one.
  void awaitRescues(Millis patience);
  // If NCCL is about to be aborted here, waits until all ranks are ready, and returns that hang.
  std::shared_ptr<Incident> awaitAbort();
  // The process is being aborted after its GPU failed at the steady time `faultAt`. This returns
  // once the ranks that wait for it have their verdict, or it has left a report of its own.
  void announceAbort(Millis faultAt);
  std::optional<std::string> status(bool withStacks);

  // Returns what raises verdicts on this rank. Use only its methods that are meant for any thread.
  Delivery& delivery();

 private:
  void reportAndWait();

  const std::shared_ptr<MonitorLoop> loop_;
  // flush() has waited for the peers to raise the error with this id, and need not wait again.
  std::atomic<uint64_t> peersAwaitedFor_{0};
};

} // namespace watchdog
