#pragma once

#include <deque>
#include <string>

#include "core/base/os.h"
#include "core/channel/network.h"
#include "scheduler.h"

namespace watchdog::simulation {

// This is longer than any simulation runs.
constexpr Millis kForever = kHour;

class Process;
struct Endpoint;

// What all processes of one simulation share.
struct Machines {
  explicit Machines(uint64_t seed) : scheduler(seed) {}
  // Returns how long a packet takes between two hosts.
  Micros delay();

  Scheduler scheduler;
  Micros usualDelay = 200;
  Micros longestDelay = 200; // One packet in fifty takes up to this long.
  std::function<void(Process& sender, Process& receiver, std::string_view bytes)> afterSend;
  std::vector<Process*> processes;
  std::map<uint16_t, std::shared_ptr<Endpoint>> listeners; // The key is the port.
  uint16_t lastPort = 0;
};

// Whatever an event loop can wait for.
struct Pollable {
  virtual ~Pollable() = default;
  virtual bool isReady(bool writes) const = 0;
};

// The kernel as one process sees it, with the ways in which a test can harm that process.
class Process : public OperatingSystem, public Network, public ThreadGroup {
 public:
  Process(Machines& shared, int itsHost);

  // Ends the process. A signal of 0 stands for an exit without last words.
  void kill(int signal);
  void freeze(Millis time);
  // Resets every open connection of this process, as a firewall or a NAT might.
  void resetConnections();
  // Holds back all packets to and from this process for that long.
  void silence(Millis time);

  // Suspends the calling thread of this process. Returns whether `ready` came true in time.
  bool await(Millis limit, const Condition& ready);

  Millis now() override;
  Micros nowInMicros() override;
  void sleep(int64_t micros) override;
  bool waitFor(const std::future<void>& future, Millis limit) override;
  std::unique_ptr<Timer> makeTimer() override;
  std::unique_ptr<Timer> makeBell() override {
    return makeTimer();
  }
  void startThread(const char* name, std::function<void()> work) override;
  std::function<void()>& tickWhileWaiting() override;
  int pid() override;
  std::string hostName() override;
  uint64_t pidSpace() override;
  uint64_t randomNumber() override;
  std::string readFile(const std::string& path, size_t limit) override;
  std::vector<int> listIds(const std::string& folder) override;
  void writeToStderr(std::string_view text) override;
  void exit(int code) override;

  std::unique_ptr<EventLoop> makeLoop() override;
  std::unique_ptr<Socket> listen(Address& address) override;
  std::unique_ptr<Socket> dial(const Address& address) override;
  Descriptor listenOnHost(const std::string& name) override;
  std::shared_ptr<void> holdLifeline(Identity& self) override;
  std::shared_ptr<void> watchLifeline(
      const Identity& rank, std::function<void(Death)> onEnded) override;

  Machines& machines;
  Scheduler& scheduler;
  const int host;
  std::optional<int> exitCode;
  Millis endedAt = kNever;
  bool isGone = false; // The kernel has freed the dead process's memory and closed its sockets.
  Micros silentUntil = 0;
  Millis longestAbsence = 0; // The process has been frozen or cut off for this long at most.
  std::string printed;
  std::vector<const Pollable*> descriptors;
  std::vector<std::shared_ptr<Endpoint>> endpoints;

 protected:
  virtual void onGone() {}

 private:
  struct Watch {
    Process* watcher;
    std::function<void(Death)> onEnded;
  };

  const int pid_;
  std::weak_ptr<void> lifeline_;
  std::vector<std::weak_ptr<Watch>> watches_;
};

} // namespace watchdog::simulation
