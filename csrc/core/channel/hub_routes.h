#pragma once

#include <map>
#include <unordered_map>

#include "core/channel/bundler.h"
#include "core/coordinator/roster.h"

namespace watchdog {

class HubRoutes {
 public:
  void offer(PeerId peer, const Identity& identity);
  const Address* hubFor(const Identity& identity) const;
  bool isHub(PeerId peer) const {
    return hubs_.contains(peer);
  }
  // Forgets a hub and returns the peers whose messages it forwarded. Any other peer is ignored.
  std::vector<PeerId> removeHub(PeerId peer);

  void addMember(PeerId hub, HubMember member, PeerId peer);
  std::optional<PeerId> peerOf(PeerId hub, HubMember member) const;
  void removeMember(PeerId peer);

  // Queues the packet for the rank that forwards to this peer. Returns false if there is none.
  bool queue(PeerId peer, const Packet& packet);
  void flush(const std::function<void(PeerId, const Packet&)>& send);
  bool isFlushed() const {
    return unsent_.empty();
  }
  // Says whether to flush now, since a verdict for every hub at once would take much memory.
  bool isFull() const;

 private:
  struct Entry {
    std::string host;
    Address address;
    std::map<HubMember, PeerId> members;
    Bundler downward;
  };
  struct Route {
    PeerId hub = 0;
    HubMember member = kHubItself;
  };

  std::unordered_map<std::string, PeerId> byHost_;
  std::unordered_map<PeerId, Entry> hubs_;
  std::unordered_map<PeerId, Route> routes_;
  std::vector<PeerId> unsent_; // These hubs have packets waiting for flush().
  size_t unsentBytes_ = 0;
};

} // namespace watchdog
