#pragma once

#include "core/exchange/channel.h"
#include "core/monitor/local_rank.h"
#include "core/sample/reporter.h"

namespace watchdog {

// This rank's part in one world: it reports to the coordinator, and does what that says. Between
// worlds the rank has one of its own. On the monitor's thread.
class Membership {
 public:
  Membership(LocalRank& local, const EventLoop& loop, const Identity& self);

  void reportIfDue();
  // Reports the present state, and asks for a receipt.
  void reportForReceipt();
  bool awaitsReceipt() const {
    return wantsReceipt_;
  }
  // The job goes on without us, so the peers must not take this rank for dead.
  void withdraw();

  Channel channel;

 private:
  void report(Status status);
  void onMessage(Message message);

  LocalRank& local_;
  const Millis joinedAt_;
  Reporter reporter_;
  bool wantsReceipt_ = false;
};

} // namespace watchdog
