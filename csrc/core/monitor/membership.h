#pragma once

#include "core/channel/channel.h"
#include "core/monitor/local_rank.h"
#include "core/sample/profiler.h"
#include "core/sample/reporter.h"

namespace watchdog {

struct Entrance {
  Identity self;
  WorldId world = kDefaultWorld;
  bool late = false; // The groups were made before the watchdog was enabled.
  // If true and there is no default group, this coordinator times DataLoader waits and sections.
  bool mayBeHome = false;
  Interfaces interfaces; // These network interfaces were working when the process joined.
};

// A Membership sends this rank's state to one coordinator and obeys it, on the monitor's thread.
class Membership {
 public:
  Membership(LocalRank& local, EventLoop& loop, Entrance entrance, uint64_t firstTag);

  void reportIfDue();
  void reportForReceipt();
  bool awaitsReceipt() const {
    return wantsReceipt_;
  }
  // Has the coordinator compare this rank's last calls with its peers', unless it has done so.
  void askForComparison();
  bool awaitsComparison() const {
    return local_.now < comparisonDueAt_;
  }
  // Keeps the peers from taking this rank for dead when the monitor stops and the job goes on.
  void withdraw();

  // Tells the coordinator that the process has left this communicator, though it keeps running.
  void leave();
  Millis leftAt() const {
    return leftAt_;
  }

  const WorldId world;
  const bool mayBeHome;
  // Ranks on this host see at once if we die holding this mutex. An orderly exit drops it first.
  std::shared_ptr<void> lifeline;
  Channel channel;
  // These questions about waits, and their answers, go to the process's other coordinators.
  std::vector<Message> forOtherWorlds;

 private:
  // `timedCalls` says how many of the rank's last calls to add with their times.
  void report(Status status, uint32_t timedCalls = 0);
  uint32_t timedCallsFor(const Inquiry& inquiry) const;
  void onMessage(Message message);
  void watch(const Identity& neighbour);
  void announceDeaths();

  LocalRank& local_;
  Network& network_;
  const Millis joinedAt_;
  const bool late_;
  Millis leftAt_ = kNever;
  Reporter reporter_;
  Profiler profiler_{local_.recorder, local_.host, world};
  ClockOffset clockOffset_;
  bool wantsReceipt_ = false;
  // At this time the rank stops waiting for the coordinator to compare its last calls.
  Millis comparisonDueAt_ = -kNever;
  uint64_t callsCompared_ = 0;
  struct Deaths {
    std::mutex mutex; // No other lock is taken under this one.
    std::vector<std::pair<Identity, Death>> seen;
  };
  const std::shared_ptr<Deaths> deaths_ = std::make_shared<Deaths>();
  uint64_t neighbourNonce_ = 0;
  std::shared_ptr<void> neighbourWatch_;
};

} // namespace watchdog
