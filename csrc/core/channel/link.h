#pragma once

#include <functional>
#include <list>
#include <string>

#include "core/channel/network.h"
#include "core/coordinator/messages.h"

namespace watchdog {

class Link {
 public:
  // A message may be at most this long until the peer has sent the job's secret and is trusted.
  static constexpr size_t kGreetingBytes = 1024;
  static constexpr size_t kMostBytes = size_t{32} << 20U;

  using State = Socket::State;

  Link(EventLoop& loop, uint64_t tag, std::unique_ptr<Socket> socket);
  Link(EventLoop& loop, uint64_t tag, const Address& dialled)
      : Link(loop, tag, loop.network.dial(dialled)) {}
  ~Link();
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  void send(Packet packet);
  // Connects, writes and reads as far as the socket allows. `handle` must not destroy the link.
  void serve(const std::function<void(Message)>& handle);

  void moveTo(EventLoop& loop);
  // Lifts the size limit of a greeting from the peer's messages, and decodes them with any `pool`.
  void trust(SharedPool* pool = nullptr) {
    mostBytes_ = kMostBytes;
    pool_ = pool;
  }
  State state() const {
    return state_;
  }
  bool isDown() const {
    return state_ == State::Refused || state_ == State::Broken;
  }
  bool isFlushed() const {
    return outgoing_.empty();
  }
  bool isAcknowledged() const {
    return state_ == State::Open && isFlushed() && socket_->isAcknowledged();
  }

 private:
  void flush();
  void parse(std::string_view arrived, const std::function<void(Message)>& handle);

  EventLoop* loop_;
  uint64_t tag_;
  std::unique_ptr<Socket> socket_;
  State state_;
  bool watchesWrites_;
  size_t mostBytes_ = kGreetingBytes;
  SharedPool* pool_ = nullptr;
  std::string incoming_;
  std::list<Packet> outgoing_;
  size_t sentOfFirst_ = 0;
  size_t queuedBytes_ = 0;
};

} // namespace watchdog
