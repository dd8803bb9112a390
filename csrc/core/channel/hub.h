#pragma once

#include <map>

#include "core/channel/bundler.h"
#include "core/channel/uplink.h"

namespace watchdog {

// In a very large job, one rank of each host is the hub. The other ranks there, its members, send
// their messages over its connection to the coordinator. A hub judges nothing, and a member can
// always connect directly instead.
class Hub {
 public:
  explicit Hub(Uplink& uplink) : uplink_(uplink) {}

  // Starts to forward the messages of another rank of this host, which the tag identifies.
  void adopt(uint64_t tag, std::unique_ptr<Link> link, const Hello& hello, Millis now);
  // Reads the messages of the forwarded rank with this event-loop tag, and ignores any other tag.
  void serve(uint64_t tag, Millis now);
  // Forwards the coordinator's messages to the members, and returns those for this rank. The caller
  // handles those afterwards, because that may be slow.
  std::vector<Message> deliver(const Bundle& bundle, Millis now);
  // Sends the members a heartbeat, or disconnects them if this rank has lost the coordinator.
  void tick(Millis now);

  bool isBusy() const {
    return !upward_.isEmpty();
  }
  // Returns whether this rank may exit, as the coordinator has each forwarded rank's last report.
  bool isIdle() const;

 private:
  struct Carried {
    std::unique_ptr<Link> link;
    bool isAcknowledged = false; // The coordinator has confirmed this member's final report.
  };

  void queue(HubMember member, const Packet& packet, Millis now);
  void dropIfDown(HubMember member, Millis now);

  Uplink& uplink_;
  std::map<HubMember, Carried> members_;
  Bundler upward_;
  Millis sendAt_ = kNever;
  Millis nextPulse_ = 0;
};

} // namespace watchdog
