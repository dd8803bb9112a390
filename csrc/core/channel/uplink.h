#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/channel/link.h"

namespace watchdog {

// Keeps a rank connected to the coordinator, directly or through a forwarding rank of its host.
// After a loss, it dials the old coordinator and then the standby ranks ahead of itself, in order.
// Once forwarding has failed, it asks to connect directly.
class Uplink {
 public:
  enum class State : uint8_t {
    Alone, // No rank ahead of this one answers, so this rank must coordinate.
    Searching,
    Attached,
  };

  Uplink(EventLoop& loop, uint64_t tag, Identity self);

  void dial(const Address& coordinator, const Token& token, Millis now);
  // Reads the connection, and passes on the coordinator's Welcome and every message after it.
  void serve(Millis now, const std::function<void(Message)>& handle);
  void tick(Millis now);
  void send(const Packet& packet);

  State state() const {
    return state_;
  }
  bool isDirect() const {
    return state_ == State::Attached && !hub_;
  }
  bool wasSilent() const {
    return wasSilent_;
  }
  void setSuccessors(std::vector<Address> successors) {
    successors_ = std::move(successors);
  }
  const Address& coordinator() const {
    return coordinator_;
  }
  const std::vector<Address>& successors() const {
    return successors_;
  }
  const Token& token() const {
    return token_;
  }

 private:
  void search(bool wasSilent, Millis now);
  void tryNext(bool giveUpOnThis, Millis now);
  void onWelcome(const Welcome& welcome, Millis now);
  void leaveHub(Millis now);

  EventLoop& loop_;
  const uint64_t tag_;
  const Identity self_;
  Token token_;
  State state_ = State::Alone;
  std::unique_ptr<Link> link_;
  bool welcomed_ = false;
  bool everAttached_ = false;
  bool wasSilent_ = false;
  Address coordinator_;
  // If this is set, we connect through this rank of our host and not straight to the coordinator.
  std::optional<Address> hub_;
  int hubFailures_ = 0;
  int redials_ = 0; // This search may redial a broken connection this many more times.
  Millis hubDeadline_ = 0; // We connect directly if the forwarding rank is silent until then.
  std::vector<Address> successors_;
  std::vector<Address> candidates_;
  // This search has given up on these coordinators, so it ignores redirections to them.
  std::vector<Address> givenUp_;
  size_t candidate_ = 0;
  Millis nextDial_ = 0;
  Millis deadline_ = 0; // The link is given up if no message has come by this time.
  // Until this time, we redial a standby coordinator that has not yet noticed the old one's death.
  Millis patience_ = 0;
};

} // namespace watchdog
