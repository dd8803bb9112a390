#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "core/monitor/membership.h"

namespace watchdog {

// Holds a connection for the default group and for each communicator outside it (each a "world"),
// and passes messages between them, on the monitor's thread. The default one always exists.
class Worlds {
 public:
  Worlds(LocalRank& local, EventLoop& loop, Rank rank);

  // Joins a communicator's watchdogs anew. Returns null if it has been closed in the meantime.
  const Membership* enter(Entrance entrance);
  void leave(WorldId world);
  Membership* find(WorldId world) const;
  // Returns the connection whose coordinator times this process's DataLoader waits and sections.
  Membership& home() const {
    return *find(local_.sampler.home);
  }
  bool hasPeers() const;

  void serve(uint64_t tag);
  void afterSample();
  void tick();
  bool isBusy() const;
  bool isCalm() const;

  void askForComparisons();
  bool awaitsComparisons() const;
  void reportForReceipts();
  bool canLeave() const;
  void withdraw();

 private:
  bool isOver(const Membership& membership, const Lanes& lanes) const;
  void chooseHome();
  void passOn(Membership& from, Message message);
  void passOnVerdicts();
  void passOn(const Delivery::News& news);

  LocalRank& local_;
  EventLoop& loop_;
  std::vector<std::unique_ptr<Membership>> memberships_; // The default group comes first.
  uint64_t channelsOpened_ = 0;
  bool hasDefaultGroup_ = false;
  // For each Trace that this process passed on lately, this has its id and the world that asked.
  std::deque<std::pair<uint64_t, WorldId>> traces_;
};

} // namespace watchdog
