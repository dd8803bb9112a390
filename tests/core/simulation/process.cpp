#include "process.h"

#include <csignal>

#include "core/base/text.h"

namespace watchdog::simulation {

// One end of a connection, or a listener. It lives as long as its process.
struct Endpoint : Pollable {
  explicit Endpoint(Process& itsOwner)
      : owner(itsOwner), descriptor(static_cast<int>(owner.descriptors.size())) {
    owner.descriptors.push_back(this);
  }
  static std::shared_ptr<Endpoint> makeIn(Process& owner) {
    return owner.endpoints.emplace_back(std::make_shared<Endpoint>(owner));
  }

  bool isReady(bool writes) const override {
    return !inbox.empty() || !backlog.empty() || hasEnded ||
           (writes && state != Socket::State::Connecting);
  }

  // Runs `arrive` at the other process after a delay, and after all that this end has sent before.
  void transmit(Process& to, std::function<void()> arrive) {
    const Micros now = owner.scheduler.micros();
    const Micros leaves = std::max({now, owner.silentUntil, to.silentUntil});
    lastArrival =
        std::max(lastArrival, leaves + (to.host == owner.host ? 20 : owner.machines.delay()));
    owner.scheduler.after(lastArrival - now, [&to, arrive = std::move(arrive)] {
      arrive();
      to.scheduler.notify(to);
    });
  }

  void close() {
    if (std::exchange(isClosed, true)) {
      return;
    }
    for (Endpoint* waiting : backlog) {
      waiting->close();
    }
    if (peer != nullptr) {
      transmit(peer->owner, [other = peer] { other->hasEnded = true; });
    }
  }

  Process& owner;
  const int descriptor;
  Endpoint* peer = nullptr;
  Socket::State state = Socket::State::Open;
  std::string inbox;
  std::deque<Endpoint*> backlog;
  bool hasEnded = false;
  bool isClosed = false;
  Micros lastArrival = 0;
};

namespace {

// Pids differ between simulations, because the core's static variables remember them.
int lastPid = 1000;

class SimulatedSocket : public Socket {
 public:
  explicit SimulatedSocket(Endpoint& end) : end_(end) {}
  ~SimulatedSocket() override {
    if (!isLeaked_ && !end_.owner.isDead) {
      end_.close();
    }
  }
  int descriptor() const override {
    return end_.descriptor;
  }
  State checkConnection() override {
    return end_.state;
  }
  size_t send(std::string_view bytes) override {
    if (!end_.owner.isDead && !end_.hasEnded) {
      end_.transmit(end_.peer->owner, [to = end_.peer, copy = std::string(bytes)] {
        to->inbox += to->hasEnded || to->isClosed ? "" : copy;
      });
      if (const auto& afterSend = end_.owner.machines.afterSend) {
        afterSend(end_.owner, end_.peer->owner, bytes);
      }
    }
    return bytes.size();
  }
  bool isAcknowledged() override {
    return end_.owner.scheduler.micros() > end_.lastArrival;
  }
  std::optional<size_t> receive(std::span<char> buffer) override {
    const size_t size = end_.inbox.copy(buffer.data(), buffer.size());
    end_.inbox.erase(0, size);
    return size > 0 || !end_.hasEnded ? std::optional(size) : std::nullopt;
  }
  std::unique_ptr<Socket> accept() override {
    errno = EAGAIN;
    if (end_.backlog.empty()) {
      return nullptr;
    }
    auto accepted = std::make_unique<SimulatedSocket>(*end_.backlog.front());
    end_.backlog.pop_front();
    return accepted;
  }
  void leak() override {
    isLeaked_ = true;
  }

 private:
  Endpoint& end_;
  bool isLeaked_ = false;
};

class SimulatedTimer : public Timer, public Pollable {
 public:
  explicit SimulatedTimer(Process& owner)
      : owner_(owner), descriptor_(static_cast<int>(owner.descriptors.size())) {
    owner.descriptors.push_back(this);
  }
  void set(int64_t nanos) override {
    firesAt_ = nanos == 0 ? kNever : owner_.scheduler.micros() + (nanos / 1000);
    if (nanos != 0) {
      owner_.scheduler.after(nanos / 1000, [&owner = owner_] { owner.scheduler.notify(owner); });
    }
  }
  bool read() override {
    return isReady(false) && std::exchange(firesAt_, kNever) != kNever;
  }
  int descriptor() const override {
    return descriptor_;
  }
  bool isReady(bool /*writes*/) const override {
    return firesAt_ <= owner_.scheduler.micros();
  }

 private:
  Process& owner_;
  const int descriptor_;
  Micros firesAt_ = kNever;
};

class SimulatedLoop : public EventLoop {
 public:
  explicit SimulatedLoop(Process& owner) : EventLoop(owner), owner_(owner) {}
  void watch(int descriptor, uint64_t tag, bool writes) override {
    forget(descriptor);
    entries_.push_back({owner_.descriptors.at(descriptor), tag, writes});
  }
  void forget(int descriptor) override {
    std::erase_if(
        entries_, [&](auto& each) { return each.source == owner_.descriptors.at(descriptor); });
  }
  std::vector<uint64_t> wait(Millis limit) override {
    if (limit > 0) {
      owner_.scheduler.block(
          1000 * limit, [&] { return std::ranges::any_of(entries_, &Entry::isReady); });
    }
    std::vector<uint64_t> tags;
    for (const Entry& each : entries_) {
      if (each.isReady()) {
        const int place = owner_.scheduler.dice.between(0, static_cast<int>(tags.size()));
        tags.insert(tags.begin() + place, each.tag);
      }
    }
    return tags;
  }

 private:
  struct Entry {
    const Pollable* source;
    uint64_t tag;
    bool writes;
    bool isReady() const {
      return source->isReady(writes);
    }
  };

  Process& owner_;
  std::vector<Entry> entries_;
};

} // namespace

Micros Machines::delay() {
  Dice& dice = scheduler.dice;
  return dice.between(
      static_cast<int>(usualDelay / 2),
      static_cast<int>(dice.oneIn(50) ? longestDelay : usualDelay));
}

Process::Process(Machines& shared, int itsHost)
    : machines(shared), scheduler(shared.scheduler), host(itsHost), pid_(++lastPid) {
  machines.processes.push_back(this);
}

// ---- Harm.

void Process::kill(int signal) {
  if (std::exchange(isDead, true)) {
    return;
  }
  endedAt = now();
  for (const auto& weak : lifeline_.expired() ? decltype(watches_){} : watches_) {
    if (const auto watch = weak.lock()) {
      const Death death{.signal = signal == SIGTERM ? 0 : signal, .isSeen = true};
      scheduler.start(*watch->watcher, [watch, death] { watch->onEnded(death); });
    }
  }
  scheduler.after(1000 + scheduler.dice.anyScaleUpTo(400'000), [this] {
    isGone = true;
    for (const auto& end : endpoints) {
      end->close();
    }
    onGone();
  });
}

void Process::freeze(Millis time) {
  longestAbsence = std::max(longestAbsence, time);
  frozenUntil = std::max(frozenUntil, scheduler.micros() + (1000 * time));
}

void Process::resetConnections() {
  for (const auto& end : endpoints) {
    if (end->peer != nullptr && end->state == Socket::State::Open && !end->hasEnded) {
      end->hasEnded = true;
      end->close();
    }
  }
  scheduler.notify(*this);
}

void Process::silence(Millis time) {
  longestAbsence = std::max(longestAbsence, time);
  silentUntil = std::max(silentUntil, scheduler.micros() + (1000 * time));
}

// ---- The operating system.

bool Process::await(Millis limit, const Condition& ready) {
  return ready() || scheduler.block(1000 * std::clamp<Millis>(limit, 0, kForever), ready);
}

Millis Process::now() {
  return scheduler.now();
}

Micros Process::nowInMicros() {
  return scheduler.micros();
}

void Process::sleep(int64_t micros) {
  scheduler.block(micros, [] { return false; });
}

bool Process::waitFor(const std::future<void>& future, Millis limit) {
  return await(
      limit, [&] { return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
}

std::unique_ptr<Timer> Process::makeTimer() {
  return std::make_unique<SimulatedTimer>(*this);
}

void Process::startThread(const char* /*name*/, std::function<void()> work) {
  scheduler.start(*this, std::move(work));
}

std::function<void()>& Process::tickWhileWaiting() {
  return scheduler.current().tickWhileWaiting;
}

int Process::pid() {
  return pid_;
}

std::string Process::hostName() {
  return cat("host", host);
}

uint64_t Process::pidSpace() {
  return host + 1;
}

uint64_t Process::randomNumber() {
  return scheduler.dice.bits();
}

// The only files are the entries under /proc that show which processes of this host exist.
std::string Process::readFile(const std::string& path, size_t /*limit*/) {
  for (const Process* other :
       path.ends_with("/stat") ? machines.processes : std::vector<Process*>{}) {
    if (other->host == host && !other->isGone && path == cat("/proc/", other->pid_, "/stat")) {
      return cat(other->pid_, " (python) S 1 1 1 0");
    }
  }
  return "";
}

std::vector<int> Process::listIds(const std::string& /*folder*/) {
  return {};
}

void Process::writeToStderr(std::string_view text) {
  printed += isDead ? "" : text;
}

void Process::exit(int code) {
  exitCode = isDead ? exitCode : code;
  kill(0);
  sleep(0); // A dead process is never resumed.
}

// ---- The network.

std::unique_ptr<EventLoop> Process::makeLoop() {
  return std::make_unique<SimulatedLoop>(*this);
}

std::unique_ptr<Socket> Process::listen(Address& address) {
  address.port = ++machines.lastPort;
  return std::make_unique<SimulatedSocket>(
      *(machines.listeners[address.port] = Endpoint::makeIn(*this)));
}

std::unique_ptr<Socket> Process::dial(const Address& address) {
  Endpoint& own = *Endpoint::makeIn(*this);
  Endpoint& listener = *machines.listeners.at(address.port);
  own.state = Socket::State::Connecting;
  if (!isDead) {
    own.transmit(listener.owner, [&own, &listener] {
      Endpoint& accepted = *Endpoint::makeIn(listener.owner);
      const bool isAccepted = !listener.isClosed && !own.isClosed;
      if (isAccepted) {
        accepted.peer = &own;
        own.peer = &accepted;
        listener.backlog.push_back(&accepted);
      }
      accepted.transmit(own.owner, [&own, isAccepted] {
        own.state = isAccepted ? Socket::State::Open : Socket::State::Refused;
      });
    });
  }
  return std::make_unique<SimulatedSocket>(own);
}

Descriptor Process::listenOnHost(const std::string& /*name*/) {
  return {};
}

std::shared_ptr<void> Process::holdLifeline(Identity& self) {
  self.lifeline = 0;
  const auto lifeline = std::make_shared<int>();
  lifeline_ = lifeline;
  watches_.clear();
  return lifeline;
}

std::shared_ptr<void> Process::watchLifeline(
    const Identity& rank, std::function<void(Death)> onEnded) {
  const auto watch = std::make_shared<Watch>(Watch{this, std::move(onEnded)});
  (*std::ranges::find(machines.processes, rank.pid, &Process::pid_))->watches_.push_back(watch);
  return watch;
}

} // namespace watchdog::simulation
