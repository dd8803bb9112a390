#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/base/descriptor.h"
#include "core/model/job.h"

namespace watchdog {

class Socket {
 public:
  enum class State : uint8_t { Connecting, Open, Refused, Broken };

  virtual ~Socket() = default;
  virtual int descriptor() const = 0;

  virtual State checkConnection() = 0;
  // Returns how many bytes were taken. A broken connection takes them all, and drops them.
  virtual size_t send(std::string_view bytes) = 0;
  // Returns whether the peer's kernel has all that was sent. Its process may not have read that.
  virtual bool isAcknowledged() = 0;
  // Returns how many bytes were read, which may be 0, or nothing once the connection has ended.
  virtual std::optional<size_t> receive(std::span<char> buffer) = 0;

  // Returns the listener's next connection. Null leaves the reason in errno.
  virtual std::unique_ptr<Socket> accept() = 0;
  virtual void leak() = 0;
};

class Network;

// An EventLoop knows each descriptor by a tag, so a stale event never reaches a dead object.
class EventLoop {
 public:
  static constexpr size_t kMostEvents = 512; // One wait returns at most this many tags.

  explicit EventLoop(Network& itsNetwork) : network(itsNetwork) {}
  virtual ~EventLoop() = default;
  virtual void watch(int descriptor, uint64_t tag, bool writes) = 0;
  virtual void forget(int descriptor) = 0;
  virtual std::vector<uint64_t> wait(Millis limit) = 0;

  Network& network;
};

// A monitor reaches other processes only through this class, so tests can simulate a network.
class Network {
 public:
  static Network& real();

  virtual std::unique_ptr<EventLoop> makeLoop();
  // Fills in the address's port. Returns null if the address cannot be bound.
  virtual std::unique_ptr<Socket> listen(Address& address);
  virtual std::unique_ptr<Socket> dial(const Address& address);
  // Listens on an abstract Unix socket, which leaves no file behind. The result may be invalid.
  virtual Descriptor listenOnHost(const std::string& name);

  // Locks a shared mutex, by which the other ranks of this host see at once that this process was
  // killed. `self` gets its descriptor. The same thread must destroy the result, which may be null.
  virtual std::shared_ptr<void> holdLifeline(Identity& self);
  // Until the result is destroyed, another thread calls `onEnded` if that rank of this host is
  // killed. The Death leaves out any signal by which launchers end a job.
  virtual std::shared_ptr<void> watchLifeline(
      const Identity& rank, std::function<void(Death)> onEnded);
};

} // namespace watchdog
