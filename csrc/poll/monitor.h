#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "deliver/delivery.h"
#include "exchange/channel.h"
#include "poll/reporter.h"
#include "poll/status_server.h"

namespace watchdog {

// The thread that keeps deadlines and talks to peers. It never takes the GIL, never calls CUDA and
// owns no tensor, Work or group. The public methods are for other threads, and each gives up after
// a bounded time.
class Monitor : public std::enable_shared_from_this<Monitor> {
 public:
  struct Invitation {
    Address address;
    Token token;
  };

  Monitor(std::shared_ptr<Recorder> recorder, Host& host, Rank rank);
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
  bool takeClearedFence(WaitId wait);

  Delivery& delivery() {
    return delivery_;
  }

 private:
  struct Task {
    std::function<bool()> step; // run at every turn until it returns true
    bool done = false;
  };
  struct Asker {
    StatusServer::Reply reply;
    bool withStacks = true;
    Millis deadline = 0;
  };

  bool runOnMonitor(Millis limit, std::function<bool()> step);
  void run();
  void turn();
  void noteSlowExit();
  void runTasks();
  void standDown();
  Millis readClock();
  void openChannel(Identity self);
  void report(Status status);
  void ask(Asker asker);
  void onMessage(Message message);

  std::shared_ptr<Recorder> recorder_;
  Host& host_;
  const Rank soloRank_;
  EventLoop loop_;
  AwakeClock clock_;
  Millis now_ = 0;
  Millis nextSample_ = 0;
  bool secondLook_ = false;
  Millis exitingSince_ = kNever;
  Sampler sampler_;
  Delivery delivery_;
  std::unique_ptr<Channel> channel_;
  std::unique_ptr<Reporter> reporter_;
  std::optional<StatusServer> statusServer_;
  std::map<uint64_t, Asker> askers_;
  uint64_t lastQuery_ = 0;
  bool wantsReceipt_ = false;
  bool stopping_ = false;

  std::mutex mutex_;
  std::condition_variable taskDone_;
  std::list<std::shared_ptr<Task>> tasks_;
  std::atomic<bool> hasTasks_{false};
  std::atomic<uint64_t> peersAwaitedFor_{0}; // a verdict
  std::set<WaitId> clearedFences_;
  bool ended_ = false;
};

} // namespace watchdog
